//! What a source keeps in the lake for all its tables: files in `<warehouse>/.lakerace/<pipeline>/<source>`.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::base::error::{Error, Result};
use crate::hudi::progress::to_json;
use crate::storage::Storage;

const VERSION: u32 = 1;

/// `None` in a pipeline without a warehouse.
#[derive(Clone)]
pub struct SourceMetadata(pub Option<Storage>);

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    content: T,
}

impl SourceMetadata {
    /// The source's folder. Fails if the pipeline has no warehouse.
    pub fn storage(&self) -> Result<&Storage> {
        self.0.as_ref().ok_or_else(|| {
            Error::Usage("it keeps a record in the warehouse; set `warehouse` at the top of the file".into())
        })
    }

    /// `None` if there is no such file, or no warehouse. Fails if it is damaged, or of a later version.
    pub fn load<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let Some(storage) = &self.0 else { return Ok(None) };
        let parse = |bytes: bytes::Bytes| serde_json::from_slice::<Versioned<serde_json::Value>>(&bytes);
        match storage
            .load(name)?
            .map(parse)
            .transpose()
            .map_err(|error| Error::damaged(storage.full_path(name), error))?
        {
            Some(Versioned { version: VERSION, content }) => {
                T::deserialize(content).map(Some).map_err(|error| Error::damaged(storage.full_path(name), error))
            }
            Some(_) => {
                Err(Error::Refused(format!("{} was written by a later version of lakerace", storage.full_path(name))))
            }
            None => Ok(None),
        }
    }

    /// Replaces the file in one durable step. It must have been loaded.
    pub fn save(&self, name: &str, content: &impl Serialize) -> Result<()> {
        self.storage()?.replace(name, &to_json(&Versioned { version: VERSION, content })?)
    }
}
