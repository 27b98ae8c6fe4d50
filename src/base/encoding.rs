//! For `#[serde(with)]`: how values that serde does not know go from one process to another.

/// As Arrow IPC.
pub mod batch {
    use arrow::array::RecordBatch;
    use arrow::error::ArrowError;
    use arrow::ipc::reader::StreamReader;
    use arrow::ipc::writer::StreamWriter;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(rows: &RecordBatch, serializer: S) -> Result<S::Ok, S::Error> {
        let encode = || {
            let mut writer = StreamWriter::try_new(Vec::new(), rows.schema_ref())?;
            writer.write(rows)?;
            writer.into_inner()
        };
        serializer.serialize_bytes(&encode().map_err(serde::ser::Error::custom)?)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<RecordBatch, D::Error> {
        let bytes = <&[u8]>::deserialize(deserializer)?;
        let decode = || {
            StreamReader::try_new(bytes, None)?.next().unwrap_or_else(|| Err(ArrowError::IpcError("no batch".into())))
        };
        decode().map_err(serde::de::Error::custom)
    }
}

pub mod array {
    use arrow::array::{Array, RecordBatch, make_array};
    use serde::{Deserializer, Serializer};

    pub fn serialize<S: Serializer>(values: &impl Array, serializer: S) -> Result<S::Ok, S::Error> {
        let rows =
            RecordBatch::try_from_iter([("", make_array(values.to_data()))]).map_err(serde::ser::Error::custom)?;
        super::batch::serialize(&rows, serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>, A: From<arrow::array::ArrayData>>(
        deserializer: D,
    ) -> Result<A, D::Error> {
        super::batch::deserialize(deserializer).map(|rows| rows.column(0).to_data().into())
    }
}

pub mod fields {
    use std::sync::Arc;

    use arrow::array::RecordBatch;
    use arrow::datatypes::{Fields, Schema};
    use serde::{Deserializer, Serializer};

    pub fn serialize<S: Serializer>(fields: &Fields, serializer: S) -> Result<S::Ok, S::Error> {
        super::batch::serialize(&RecordBatch::new_empty(Arc::new(Schema::new(fields.clone()))), serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Fields, D::Error> {
        super::batch::deserialize(deserializer).map(|rows| rows.schema_ref().fields().clone())
    }
}

pub mod schema {
    use arrow::datatypes::{Schema, SchemaRef};
    use serde::{Deserializer, Serializer};

    pub fn serialize<S: Serializer>(schema: &SchemaRef, serializer: S) -> Result<S::Ok, S::Error> {
        super::fields::serialize(schema.fields(), serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SchemaRef, D::Error> {
        super::fields::deserialize(deserializer).map(|fields| Schema::new(fields).into())
    }
}

/// For types that leave fields out, or that need a format which describes itself.
pub mod json {
    use serde::de::DeserializeOwned;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(value: &impl Serialize, serializer: S) -> Result<S::Ok, S::Error> {
        serde_json::to_string(value).map_err(serde::ser::Error::custom)?.serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>, T: DeserializeOwned>(deserializer: D) -> Result<T, D::Error> {
        serde_json::from_str(<&str>::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}
