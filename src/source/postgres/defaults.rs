//! What a table's rows got in a column that was added with a constant default. Postgres keeps that in its catalog, and
//! leaves the rows as they are.

use std::collections::HashMap;

use serde::Deserialize;
use tokio_postgres::types::Type;

use super::connection::Session;
use super::shape::PostgresShape;
use crate::base::error::Result;

const MISSING_VALUES: &str = "
    SELECT attname AS name, min(value) AS value
    FROM pg_attribute, array_to_string(attmissingval, '') value
    WHERE attrelid = ANY($1) AND atthasmissing AND NOT attisdropped GROUP BY attname HAVING count(DISTINCT value) = 1";

/// As text, by the name of each column that has one, and the same in all partitions.
pub async fn missing_values(session: &Session, shape: &PostgresShape) -> Result<HashMap<String, String>> {
    #[derive(Deserialize)]
    struct Missing {
        name: String,
        value: String,
    }
    let leaves: Vec<_> = shape.files.keys().copied().collect();
    let found: Vec<Missing> = session.rows(MISSING_VALUES, &[(&leaves, Type::OID_ARRAY)]).await?;
    let readable = found.into_iter().filter(|missing| !missing.value.contains(char::REPLACEMENT_CHARACTER));
    Ok(readable.map(|missing| (missing.name, missing.value)).collect())
}
