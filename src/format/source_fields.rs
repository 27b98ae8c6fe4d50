//! The fields of `_source`: what a source tells of a change beside its row. Each is worked out only when it is asked for.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int32Array, Int64Array, StringArray, TimestampMicrosecondArray, new_null_array};

use super::event::Envelope;
use super::types::Type;
use super::{Decoded, Format, Origin};
use crate::base::change::Op;
use crate::hudi::schema::UTC;

/// The name under which expressions find the fields.
pub const SOURCE: &str = "_source";

/// A field of `_source`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum SourceField {
    Op,
    Time,
    Position,
    Database,
    Schema,
    Table,
    File,
    Topic,
    Partition,
    Offset,
    Key,
    Headers,
}

impl SourceField {
    /// Those of a database, and of a change message.
    pub const OF_CHANGES: [Self; 6] = [Self::Op, Self::Time, Self::Position, Self::Database, Self::Schema, Self::Table];
    /// Those of a file's record.
    pub const OF_FILES: [Self; 3] = [Self::Op, Self::Position, Self::File];
    /// Those of a Kafka message.
    pub const OF_KAFKA: [Self; 8] =
        [Self::Op, Self::Time, Self::Position, Self::Topic, Self::Partition, Self::Offset, Self::Key, Self::Headers];

    /// Each once.
    pub fn all() -> impl Iterator<Item = Self> {
        let own = [Self::File, Self::Topic, Self::Partition, Self::Offset, Self::Key, Self::Headers];
        Self::OF_CHANGES.into_iter().chain(own)
    }

    /// As it follows `_source.`.
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// Its name as a column that an expression reads, such as `_source.op`.
    pub fn column(self) -> String {
        format!("{SOURCE}.{}", self.name())
    }

    /// The inverse of [`Self::column`].
    pub fn of_column(column: &str) -> Option<Self> {
        let name = column.strip_prefix(SOURCE)?.strip_prefix('.')?;
        Self::all().find(|field| field.name() == name)
    }

    /// The type of its values.
    pub fn ty(self) -> Type {
        match self {
            Self::Time => Type::Timestamp { digits: 6, zoned: true },
            Self::Partition => Type::Int,
            Self::Offset => Type::Bigint,
            Self::Headers => Type::Map(Box::new(Type::String)),
            _ => Type::String,
        }
    }

    /// Whether a row that is loaded again has another value there.
    pub fn differs_in_loads(self) -> bool {
        matches!(self, Self::Op | Self::Time | Self::Position)
    }
}

/// What a source has done to a row.
#[derive(Clone, Copy, PartialEq)]
pub enum SourceOp {
    Insert,
    Update,
    Delete,
    /// It was read from a snapshot.
    Load,
}

impl SourceOp {
    fn name(self) -> &'static str {
        ["insert", "update", "delete", "load"][self as usize]
    }
}

/// The full name of a database's table.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct TableName {
    pub database: String,
    pub schema: String,
    pub table: String,
}

/// Rows of a database that follow each other, and were changed in one way at one time.
pub struct RowSpan {
    /// The number of rows up to its end.
    pub end: usize,
    /// That of its rows which are not deletes.
    pub op: SourceOp,
    /// In microseconds since 1970.
    pub time: i64,
    /// For loaded rows, the mark of their snapshot's offset.
    pub load: Option<u64>,
}

/// Where the fields of some rows are found.
#[derive(Default)]
pub enum Provenance {
    /// They are plain records.
    #[default]
    Records,
    /// In the envelopes of their messages, which have this format.
    Messages(Format),
    Database(TableName, Vec<RowSpan>),
}

fn texts<T: AsRef<str>>(values: impl Iterator<Item = Option<T>>) -> ArrayRef {
    Arc::new(values.collect::<StringArray>())
}

impl Decoded {
    /// The value of a field for each row. It is null where the source does not tell it.
    pub fn source_field(&self, field: SourceField) -> ArrayRef {
        let (origins, count) = (&self.origins, self.changes.ops.len());
        let repeated = |text: &str| Arc::new(StringArray::new_repeated(text, count)) as ArrayRef;
        match (field, &origins.provenance) {
            (SourceField::Op, _) => texts(self.source_ops().into_iter().map(|op| Some(op.name()))),
            (SourceField::Time, _) => Arc::new(self.source_times()),
            (SourceField::Position, _) => texts(self.positions().into_iter().map(Some)),
            (SourceField::Database, Provenance::Database(name, _)) => repeated(&name.database),
            (SourceField::Schema, Provenance::Database(name, _)) => repeated(&name.schema),
            (SourceField::Table, Provenance::Database(name, _)) => repeated(&name.table),
            (SourceField::Database, _) => texts(self.envelopes().map(|envelope| envelope.database)),
            (SourceField::Schema, _) => texts(self.envelopes().map(|envelope| envelope.schema)),
            (SourceField::Table, _) => texts(self.envelopes().map(|envelope| envelope.table)),
            (SourceField::File | SourceField::Topic, _) => repeated(&origins.name),
            (SourceField::Partition, _) => {
                Arc::new(Int32Array::from_iter_values(origins.rows.iter().map(|origin| origin.part as i32)))
            }
            (SourceField::Offset, _) => {
                Arc::new(Int64Array::from_iter_values(origins.rows.iter().map(|origin| origin.number as i64)))
            }
            (SourceField::Key | SourceField::Headers, _) => {
                self.of_carrier(field).cloned().unwrap_or_else(|| new_null_array(&field.ty().arrow(), count))
            }
        }
    }

    fn of_carrier(&self, wanted: SourceField) -> Option<&ArrayRef> {
        self.origins.carrier_fields.iter().find(|(field, _)| *field == wanted).map(|(_, values)| values)
    }

    /// For each row. It is empty unless the row is from a change message.
    fn envelopes(&self) -> impl Iterator<Item = Envelope> {
        let format = if let Provenance::Messages(format) = self.origins.provenance { Some(format) } else { None };
        let read = move |origin: &Origin| Envelope::read(format?, &self.origins.record(origin)?);
        self.origins.rows.iter().map(move |origin| read(origin).unwrap_or_default())
    }

    /// For each row of a database, its span.
    fn spans(&self) -> Option<impl Iterator<Item = &RowSpan>> {
        let Provenance::Database(_, spans) = &self.origins.provenance else { return None };
        let starts = std::iter::once(0).chain(spans.iter().map(|span| span.end));
        Some(spans.iter().zip(starts).flat_map(|(span, start)| std::iter::repeat_n(span, span.end - start)))
    }

    fn source_ops(&self) -> Vec<SourceOp> {
        let told: Vec<_> = match self.spans() {
            Some(spans) => spans.map(|span| span.op).collect(),
            None => self.envelopes().map(|envelope| envelope.op.unwrap_or(SourceOp::Insert)).collect(),
        };
        // An old image counts only if it is that of a key which goes away.
        let op = |(told, op): (SourceOp, &Op)| if *op == Op::Upsert { told } else { SourceOp::Delete };
        told.into_iter().zip(&self.changes.ops).map(op).collect()
    }

    /// When the source committed each row, or else when its message was sent.
    pub fn source_times(&self) -> TimestampMicrosecondArray {
        let sent = self.of_carrier(SourceField::Time).and_then(|times| times.as_any().downcast_ref());
        let mut sent = sent.into_iter().flat_map(TimestampMicrosecondArray::iter);
        let mut times = Vec::new();
        match self.spans() {
            Some(spans) => times.extend(spans.map(|span| Some(span.time))),
            None => {
                for envelope in self.envelopes() {
                    times.push(envelope.time.or(sent.next().flatten()));
                }
            }
        }
        TimestampMicrosecondArray::from(times).with_timezone(UTC)
    }

    /// Texts that sort as their changes follow each other in one log, partition or file.
    fn positions(&self) -> Vec<String> {
        let mut places: Vec<_> = self.origins.rows.iter().map(|origin| (origin.part, origin.id)).collect();
        for (place, span) in places.iter_mut().zip(self.spans().into_iter().flatten()) {
            if let Some(mark) = span.load {
                *place = (mark, 0);
            }
        }
        places.into_iter().map(|(part, id)| format!("{part:020}-{id:020}")).collect()
    }
}
