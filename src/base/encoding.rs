//! For `#[serde(with)]`: how values that serde does not know go from one process to another.

/// As Arrow IPC.
pub mod batch {
    use arrow::array::RecordBatch;
    use arrow::buffer::{Buffer, MutableBuffer};
    use arrow::error::ArrowError;
    use arrow::ipc::reader::StreamDecoder;
    use arrow::ipc::writer::StreamEncoder;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    /// The pieces of an IPC stream, most of which are the batch's own buffers.
    pub fn to_ipc(rows: &RecordBatch) -> Result<Vec<Buffer>, ArrowError> {
        StreamEncoder::try_new(rows.schema_ref())?.encode(rows)
    }

    /// The first batch of an IPC stream. It keeps its values there.
    pub fn from_ipc(mut stream: Buffer) -> Result<RecordBatch, ArrowError> {
        StreamDecoder::new().decode(&mut stream)?.ok_or_else(|| ArrowError::IpcError("no batch".into()))
    }

    /// Writes the pieces of the batch's stream.
    pub fn serialize<S: Serializer>(rows: &RecordBatch, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(to_ipc(rows).map_err(serde::ser::Error::custom)?.iter().map(|piece| Piece(piece)))
    }

    #[derive(Serialize)]
    struct Piece<'a>(#[serde(with = "super::packed")] &'a [u8]);

    /// Joins the pieces, and reads the batch. The format must lend its bytes.
    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<RecordBatch, D::Error> {
        let pieces = Vec::<&[u8]>::deserialize(deserializer)?;
        let mut stream = MutableBuffer::with_capacity(pieces.iter().map(|piece| piece.len()).sum());
        pieces.into_iter().for_each(|piece| stream.extend_from_slice(piece));
        from_ipc(stream.into()).map_err(serde::de::Error::custom)
    }
}

/// A list of plain values as they lie in memory, where serde would take each by itself.
pub mod packed {
    use serde::{Deserialize, Deserializer, Serializer};
    use zerocopy::{Immutable, IntoBytes, TryFromBytes};

    /// Writes the values' bytes after their length.
    pub fn serialize<S: Serializer, T: IntoBytes + Immutable>(values: &[T], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(values.as_bytes())
    }

    /// Copies the values out. The format must lend its bytes.
    pub fn deserialize<'de, D: Deserializer<'de>, T: TryFromBytes>(deserializer: D) -> Result<Vec<T>, D::Error> {
        let all = <&[u8]>::deserialize(deserializer)?.chunks_exact(size_of::<T>());
        let mut values = Vec::with_capacity(all.len());
        for bytes in all {
            values.push(T::try_read_from_bytes(bytes).map_err(|_| serde::de::Error::custom("a value is invalid"))?);
        }
        Ok(values)
    }
}

pub mod array {
    use arrow::array::{Array, RecordBatch, make_array};
    use serde::{Deserializer, Serializer};

    /// Writes the array as a batch of one column.
    pub fn serialize<S: Serializer>(values: &impl Array, serializer: S) -> Result<S::Ok, S::Error> {
        let rows =
            RecordBatch::try_from_iter([("", make_array(values.to_data()))]).map_err(serde::ser::Error::custom)?;
        super::batch::serialize(&rows, serializer)
    }

    /// Reads the array from a batch of one column.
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

    /// Writes the fields as a batch without rows.
    pub fn serialize<S: Serializer>(fields: &Fields, serializer: S) -> Result<S::Ok, S::Error> {
        super::batch::serialize(&RecordBatch::new_empty(Arc::new(Schema::new(fields.clone()))), serializer)
    }

    /// Reads the fields from the schema of a batch.
    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Fields, D::Error> {
        super::batch::deserialize(deserializer).map(|rows| rows.schema_ref().fields().clone())
    }
}

pub mod schema {
    use arrow::datatypes::{Schema, SchemaRef};
    use serde::{Deserializer, Serializer};

    /// Writes the schema's fields, and leaves its own metadata out.
    pub fn serialize<S: Serializer>(schema: &SchemaRef, serializer: S) -> Result<S::Ok, S::Error> {
        super::fields::serialize(schema.fields(), serializer)
    }

    /// Reads fields, and makes a schema of them.
    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SchemaRef, D::Error> {
        super::fields::deserialize(deserializer).map(|fields| Schema::new(fields).into())
    }
}

/// In one piece, where serde would take each byte by itself.
pub mod bytes {
    use bytes::Bytes;
    use serde::{Deserialize, Deserializer};

    pub use super::packed::serialize;

    /// Copies the bytes out. The format must lend them.
    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Bytes, D::Error> {
        <&[u8]>::deserialize(deserializer).map(Bytes::copy_from_slice)
    }
}

/// For types that leave fields out, or that need a format which describes itself.
pub mod json {
    use serde::de::DeserializeOwned;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    /// Writes the value as a string of JSON.
    pub fn serialize<S: Serializer>(value: &impl Serialize, serializer: S) -> Result<S::Ok, S::Error> {
        serde_json::to_string(value).map_err(serde::ser::Error::custom)?.serialize(serializer)
    }

    /// Reads the value from a string of JSON. The format must lend its text.
    pub fn deserialize<'de, D: Deserializer<'de>, T: DeserializeOwned>(deserializer: D) -> Result<T, D::Error> {
        serde_json::from_str(<&str>::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}
