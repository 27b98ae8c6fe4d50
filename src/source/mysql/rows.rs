//! Rows on their way to the workers, with what decodes them.

use std::collections::BTreeMap;
use std::sync::Arc;

use mysql_async::Value;

use super::server::MysqlServer;
use super::shape::{MysqlColumn, MysqlShape};
use crate::base::error::Result;
use crate::format::ChangeBuilder;
use crate::format::mysql::{Cursor, Field, MysqlDecoder, MysqlType, Packing, RowsEventKind};
use crate::format::types::Columns;
use crate::source::database::server::{Captured, RawRows};

/// The columns that rows are decoded into.
pub struct DecodedColumns<'a> {
    pub server: &'a MysqlServer,
    pub planned: &'a Captured<MysqlShape>,
    /// The planned ones first.
    pub columns: &'a Columns,
}

impl DecodedColumns<'_> {
    /// For rows in `shape`, whose columns have these `places`. In any other they get what `defaults` has for its name.
    pub fn decoder(
        &self,
        shape: &[MysqlColumn],
        places: &[Option<usize>],
        defaults: &BTreeMap<String, String>,
    ) -> Result<MysqlDecoder> {
        let fields = shape.iter().zip(places).map(|(column, place)| self.field(column, *place));
        let mut decoder = MysqlDecoder { fields: fields.collect::<Result<_>>()?, defaults: Vec::new() };
        for (place, column) in self.planned.shape.columns.iter().enumerate() {
            if let Some(text) = defaults.get(&self.columns[place].0).filter(|_| !places.contains(&Some(place))) {
                decoder.defaults.push((self.field(column, Some(place))?, text.clone()));
            }
        }
        Ok(decoder)
    }

    fn field(&self, MysqlColumn(name, kind, _): &MysqlColumn, place: Option<usize>) -> Result<Field> {
        let (server, table) = (self.server, &self.planned.table);
        let charset = server.charset(if let MysqlType::Text(_, charset) = kind { charset } else { "utf8mb4" })?;
        let full_name = format!("{}.{name}", table.full_name());
        let is_key = place.is_some_and(|place| table.key.contains(&self.columns[place].0));
        Ok(Field::new(full_name, place, kind.clone(), charset, &server.settings.specials, is_key))
    }
}

/// A decoder for the rows that follow one table map.
pub struct Mapped {
    decoder: MysqlDecoder,
    /// With MariaDB's hashes, which have no field.
    layout: Vec<Packing>,
}

impl Mapped {
    /// `None` if the map's columns are not the decoder's.
    pub fn new(mut decoder: MysqlDecoder, hashes: usize, map: &[u8]) -> Option<Self> {
        let mut map = Cursor(map);
        let (codes, mut metadata) = (map.counted()?, Cursor(map.counted()?));
        let kinds =
            decoder.fields.iter().map(|field| &field.kind).chain(std::iter::repeat_n(&MysqlType::Signed(8), hashes));
        let layout = kinds.zip(codes).map(|(kind, code)| Packing::of(kind, *code, &mut metadata));
        let layout = layout.collect::<Option<_>>().filter(|_| codes.len() == decoder.fields.len() + hashes)?;
        let _nullable = map.take(codes.len().div_ceil(8))?;
        while let Some(code) = map.byte() {
            let mut value = Cursor(map.counted()?);
            for field in &mut decoder.fields {
                if let (5, MysqlType::Set(labels)) | (6, MysqlType::Enum(labels)) = (code, &mut field.kind) {
                    for place in 0..value.count()? {
                        if let (Ok(logged), Some(label)) = (str::from_utf8(value.counted()?), labels.get_mut(place))
                            && (logged == label || logged.replace(|c| c > '\u{ffff}', "?") == *label)
                        {
                            logged.clone_into(label);
                            field.doubtful.retain(|doubtful| *doubtful != place);
                        }
                    }
                }
            }
        }
        Some(Self { decoder, layout })
    }

    /// `None` if the bytes are not rows of this map.
    pub fn rows(self: &Arc<Self>, action: RowsEventKind, bytes: Vec<u8>) -> Option<LoggedRows> {
        let (images, each) = (Packing::count_rows(&self.layout, &bytes)?, action.images().len());
        (images % each == 0).then(|| LoggedRows { mapped: self.clone(), action, records: images / each, bytes })
    }
}

/// The row images of a row event, not yet decoded.
pub struct LoggedRows {
    mapped: Arc<Mapped>,
    action: RowsEventKind,
    records: usize,
    bytes: Vec<u8>,
}

impl RawRows for LoggedRows {
    fn records(&self) -> usize {
        self.records
    }

    fn bytes(&self) -> usize {
        self.bytes.len() + size_of::<Self>()
    }

    fn alters(&self) -> bool {
        self.action != RowsEventKind::Insert
    }

    fn decode(&self, changes: &mut ChangeBuilder) {
        self.mapped.decoder.push_logged(changes, &self.mapped.layout, self.action, &self.bytes);
    }
}

/// Rows that a load has selected, not yet decoded.
pub struct SelectedRows {
    decoder: Arc<MysqlDecoder>,
    /// One row after another.
    values: Vec<Value>,
    bytes: usize,
}

impl SelectedRows {
    /// Without rows.
    pub fn new(decoder: Arc<MysqlDecoder>) -> Self {
        Self { decoder, values: Vec::new(), bytes: 0 }
    }

    /// Adds a row, and counts the memory that it takes.
    pub fn push(&mut self, row: Vec<Value>) {
        let owned = |value: &Value| if let Value::Bytes(bytes) = value { bytes.len() } else { 0 };
        self.bytes += size_of_val(&row[..]) + row.iter().map(owned).sum::<usize>();
        self.values.extend(row);
    }
}

impl RawRows for SelectedRows {
    fn records(&self) -> usize {
        self.values.len() / self.decoder.fields.len()
    }

    fn bytes(&self) -> usize {
        self.bytes
    }

    fn alters(&self) -> bool {
        false
    }

    fn decode(&self, changes: &mut ChangeBuilder) {
        self.values.chunks(self.decoder.fields.len()).for_each(|row| self.decoder.push_selected(changes, row));
    }
}
