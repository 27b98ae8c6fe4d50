//! Confluent's wire format: a zero byte, the id of a schema in a registry, and a datum.

use std::sync::Arc;

use super::{AvroInput, Schema};

/// The schema with an id, or why messages with that id are bad records.
pub type Lookup = Arc<Result<Schema, String>>;

/// The schema's id and the datum.
#[inline]
pub fn framed(bytes: &[u8]) -> Option<(u32, &[u8])> {
    let (id, datum) = bytes.strip_prefix(&[0])?.split_first_chunk()?;
    Some((u32::from_be_bytes(*id), datum))
}

/// The schemas that the keys and values of some messages name, by their ids.
#[derive(Default)]
pub struct RegisteredSchemas(pub std::collections::HashMap<u32, Lookup>);

impl RegisteredSchemas {
    /// A key or a value as JSON, with its schema; or else why it is bad.
    pub fn json_of(&self, bytes: &[u8]) -> Result<(Vec<u8>, &Schema), String> {
        let known = framed(bytes).and_then(|(id, datum)| Some((self.0.get(&id)?, datum)));
        let (lookup, datum) =
            known.ok_or("the message does not begin with a zero byte and a schema's id; check `format`")?;
        let (schema, mut input, mut json) = (lookup.as_ref().as_ref()?, AvroInput(datum), Vec::with_capacity(1024));
        schema.write_json(&mut input, &mut json)?;
        if input.0.is_empty() { Ok((json, schema)) } else { Err("bytes follow the Avro datum".into()) }
    }
}
