//! How far a source has been read, in the form in which a commit stores it.

use std::fmt;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;

const NULL: &str = "null";

/// JSON whose meaning only its source knows. It is kept as text, which takes a tenth of the memory of a tree.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "Value")]
pub struct Position(Arc<str>);

impl Position {
    /// In its source's own form.
    pub fn parse<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_str(&self.0)
    }

    /// Whether it is the default, from which a source begins anew.
    pub fn is_null(&self) -> bool {
        &*self.0 == NULL
    }
}

impl Default for Position {
    fn default() -> Self {
        Self(NULL.into())
    }
}

impl From<Value> for Position {
    fn from(json: Value) -> Self {
        Self(json.to_string().into())
    }
}

impl fmt::Display for Position {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl Serialize for Position {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.parse::<Value>().map_err(serde::ser::Error::custom)?.serialize(serializer)
    }
}
