//! Column types as a pipeline file declares them.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef, TimeUnit};

use crate::hudi::schema::{NUMERIC_TEXT, UTC, list_of, map_of, map_value, type_name};

/// How deep arrays, maps and structs may nest.
pub const MAX_DEPTH: usize = 16;
/// How many columns a table can get from its input, with the fields within them.
pub const MAX_COLUMNS: usize = 10_000;
const KNOWN: &str = "boolean, int, bigint, float, double, decimal(p,s), string, binary, date, time, timestamp(p), \
                     timestamptz(p), array<T>, map<string,T> and struct<a T, …>";

/// The type of MySQL's BIGINT UNSIGNED.
pub const UNSIGNED_BIGINT: Type = Type::Decimal { precision: 20, scale: 0 };

/// The names and types of a table's columns, or of a struct's fields, in their order.
pub type Columns = Vec<(String, Type)>;

/// A `digits` is the digits of a second, which also gives the unit of a bare integer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Type {
    Boolean,
    Int,
    Bigint,
    Float,
    Double,
    Decimal {
        precision: u8,
        scale: u8,
    },
    String,
    /// A string that holds a number, and so does not compare as one.
    NumericText,
    Binary,
    Date,
    Time {
        digits: u8,
    },
    Timestamp {
        digits: u8,
        zoned: bool,
    },
    Array(Box<Type>),
    Map(Box<Type>),
    Struct(Columns),
}

/// The Arrow schema of these columns, all of them nullable.
pub fn arrow_schema(columns: &Columns) -> SchemaRef {
    Arc::new(Schema::new(columns.iter().map(|(name, ty)| ty.field(name)).collect::<Vec<_>>()))
}

/// Why a message with so many fields is refused.
pub fn too_many_columns(count: usize) -> String {
    format!(
        "it would give its table {count} columns or more, and the limit is {MAX_COLUMNS}; send such data as one \
         column of JSON text or a map"
    )
}

/// A name as Avro allows it.
pub fn lake_name(name: &str) -> String {
    let mut spelled = String::with_capacity(name.len());
    for c in name.chars() {
        match c {
            _ if c.is_ascii_alphanumeric() => spelled.push(c),
            _ if c.is_ascii() => spelled.push('_'),
            _ => spelled.push_str(&format!("u{:04x}", u32::from(c))),
        }
    }
    if spelled.is_empty() || spelled.starts_with(|c: char| c.is_ascii_digit()) || spelled.starts_with("_hoodie_") {
        spelled.insert(0, '_');
    }
    spelled
}

/// A database's column names as a table can have them: Avro names that differ in more than letter case.
pub fn lake_names<'a>(names: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    let mut taken = foldhash::HashSet::default();
    // For each name, how many underscores it has needed so far.
    let mut suffixes = foldhash::HashMap::<String, usize>::default();
    let mut all = Vec::new();
    for name in names {
        let mut name = lake_name(name);
        let suffix = suffixes.entry(name.to_ascii_lowercase()).or_default();
        name.push_str(&"_".repeat(*suffix));
        while !taken.insert(name.to_ascii_lowercase()) {
            name.push('_');
            *suffix += 1;
        }
        all.push(name);
    }
    all
}

/// The columns that hold the values of Arrow fields. The error names a field that no type holds.
pub fn columns_of(fields: &arrow::datatypes::Fields) -> Result<Columns, String> {
    let column = |field: &Arc<Field>| {
        let ty = match Type::holding(field.data_type()) {
            Ok(Type::String) if field.metadata().contains_key(NUMERIC_TEXT) => Type::NumericText,
            held => held.map_err(|why| format!("column `{}`: {why}", field.name()))?,
        };
        Ok((field.name().clone(), ty))
    };
    fields.iter().map(column).collect()
}

impl Type {
    /// A nullable Arrow field of this type, marked in its metadata if it is [`Self::NumericText`].
    pub fn field(&self, name: &str) -> Field {
        let field = Field::new(name, self.arrow(), true);
        match self {
            Self::NumericText => field.with_metadata([(NUMERIC_TEXT.to_owned(), "true".to_owned())]),
            _ => field,
        }
    }

    /// One, or for structs the number of their fields.
    pub fn column_count(&self) -> usize {
        match self {
            Self::Array(inner) | Self::Map(inner) => inner.column_count(),
            Self::Struct(fields) => fields.iter().map(|(_, ty)| ty.column_count()).sum(),
            _ => 1,
        }
    }

    /// The Arrow type that a table holds its values in.
    pub fn arrow(&self) -> DataType {
        match self {
            Self::Boolean => DataType::Boolean,
            Self::Int => DataType::Int32,
            Self::Bigint => DataType::Int64,
            Self::Float => DataType::Float32,
            Self::Double => DataType::Float64,
            Self::Decimal { precision, scale } => DataType::Decimal128(*precision, *scale as i8),
            Self::String | Self::NumericText => DataType::Utf8,
            Self::Binary => DataType::Binary,
            Self::Date => DataType::Date32,
            Self::Time { .. } => DataType::Time64(TimeUnit::Microsecond),
            Self::Timestamp { digits, zoned } => {
                let unit = if *digits <= 3 { TimeUnit::Millisecond } else { TimeUnit::Microsecond };
                DataType::Timestamp(unit, zoned.then(|| UTC.into()))
            }
            Self::Array(element) => list_of(element.field("")),
            Self::Map(value) => map_of(value.field("")),
            Self::Struct(fields) => DataType::Struct(arrow_schema(fields).fields().clone()),
        }
    }

    /// The narrowest type for values of an Arrow type.
    pub fn holding(data_type: &DataType) -> Result<Self, String> {
        use DataType::*;
        Ok(match data_type {
            Boolean => Self::Boolean,
            Int8 | Int16 | Int32 | UInt8 | UInt16 => Self::Int,
            Int64 | UInt32 => Self::Bigint,
            UInt64 => Self::Decimal { precision: 20, scale: 0 },
            Float16 | Float32 => Self::Float,
            Float64 => Self::Double,
            Decimal32(p, s) | Decimal64(p, s) | Decimal128(p, s) if *s >= 0 => {
                Self::Decimal { precision: *p, scale: *s as u8 }
            }
            Null | Utf8 | LargeUtf8 | Utf8View => Self::String,
            Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => Self::Binary,
            Date32 | Date64 => Self::Date,
            Time32(_) | Time64(_) => Self::Time { digits: 6 },
            Timestamp(unit, zone) => Self::Timestamp { digits: *unit as u8 * 3, zoned: zone.is_some() },
            List(element) => Self::Array(Self::holding(element.data_type())?.into()),
            Map(entries, _) => Self::Map(Self::holding(map_value(entries).data_type())?.into()),
            Struct(fields) if !fields.is_empty() => Self::Struct(columns_of(fields)?),
            Dictionary(_, values) => Self::holding(values)?,
            other => return Err(format!("a table cannot hold the type {other}")),
        })
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&type_name(&self.arrow()))
    }
}

impl std::str::FromStr for Type {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parser = Parser(text);
        let ty = parser.parse(0)?;
        match parser.0.trim() {
            "" => Ok(ty),
            rest => Err(format!("`{rest}` follows the type; the types are {KNOWN}")),
        }
    }
}

struct Parser<'a>(&'a str);

impl<'a> Parser<'a> {
    fn word(&mut self) -> &'a str {
        let text = self.0.trim_start();
        let (word, rest) = text.split_at(text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len()));
        self.0 = rest;
        word
    }

    /// One in quotes, such as `"zip code"`, gets the name that a table can have.
    fn field_name(&mut self) -> String {
        for quote in ['"', '`'] {
            if let Some((name, rest)) = self.0.trim_start().strip_prefix(quote).and_then(|rest| rest.split_once(quote))
            {
                self.0 = rest;
                return lake_name(name);
            }
        }
        self.word().to_owned()
    }

    fn eat(&mut self, token: &str) -> bool {
        let text = self.0.trim_start();
        let found = text.get(..token.len()).is_some_and(|start| start.eq_ignore_ascii_case(token));
        if found {
            self.0 = &text[token.len()..];
        }
        found
    }

    fn expect(&mut self, token: &str) -> Result<(), String> {
        match (self.eat(token), self.0.trim()) {
            (true, _) => Ok(()),
            (false, "") => Err(format!("the type lacks a `{token}` at its end")),
            (false, rest) => Err(format!("the type lacks a `{token}` before `{rest}`")),
        }
    }

    fn numbers(&mut self) -> Result<Vec<u32>, String> {
        let mut numbers = Vec::new();
        if self.eat("(") {
            while numbers.is_empty() || self.eat(",") {
                numbers.push(self.word().parse().map_err(|_| "the type lacks a number in its brackets")?);
            }
            self.expect(")")?;
        }
        Ok(numbers)
    }

    fn parse(&mut self, depth: usize) -> Result<Type, String> {
        if depth > MAX_DEPTH {
            return Err(format!("types nest at most {MAX_DEPTH} deep"));
        }
        let name = self.word().to_lowercase();
        let _second_word = self.eat("precision") || self.eat("varying");
        let numbers = self.numbers()?;
        let digits = || match numbers[..] {
            [] => Ok(6),
            [digits @ 0..=9] => Ok(digits as u8),
            _ => Err(format!("{name}(p) takes the digits of a second, from 0 to 9")),
        };
        Ok(match name.as_str() {
            "boolean" | "bool" => Type::Boolean,
            "int" | "integer" | "int4" | "int32" | "smallint" | "int2" | "tinyint" => Type::Int,
            "bigint" if self.eat("unsigned") => UNSIGNED_BIGINT,
            "bigint" | "int8" | "int64" | "long" => Type::Bigint,
            "float" | "real" | "float4" | "float32" if numbers.is_empty() => Type::Float,
            "double" | "float8" | "float64" => Type::Double,
            "decimal" | "numeric" | "dec" => match (numbers.first(), numbers.get(1).unwrap_or(&0)) {
                (Some(precision @ 1..=38), scale) if scale <= precision && numbers.len() <= 2 => {
                    Type::Decimal { precision: *precision as u8, scale: *scale as u8 }
                }
                _ => {
                    return Err(
                        "a decimal needs a precision from 1 to 38 and a scale no greater, as in decimal(12,2)".into()
                    );
                }
            },
            "string" | "text" | "varchar" | "char" | "character" | "uuid" | "json" | "jsonb" => Type::String,
            "binary" | "bytes" | "varbinary" | "bytea" | "blob" => Type::Binary,
            "date" => Type::Date,
            "time" => Type::Time { digits: digits()? },
            "timestamp" | "datetime" | "timestamp_ntz" => {
                let zoned =
                    !self.eat("without time zone") && (self.eat("with time zone") || self.eat("with local time zone"));
                Type::Timestamp { digits: digits()?, zoned }
            }
            "timestamptz" | "timestamp_ltz" => Type::Timestamp { digits: digits()?, zoned: true },
            "array" | "list" | "map" | "struct" | "row" => {
                self.expect("<")?;
                let nested = self.parse_nested(&name, depth + 1)?;
                self.expect(">")?;
                nested
            }
            _ => return Err(format!("`{name}` is not a type; the types are {KNOWN}")),
        })
    }

    fn parse_nested(&mut self, kind: &str, depth: usize) -> Result<Type, String> {
        match kind {
            "array" | "list" => Ok(Type::Array(self.parse(depth)?.into())),
            "map" if self.parse(depth)? != Type::String => {
                Err("a map's keys must be strings, as in map<string,int>".into())
            }
            "map" => self.expect(",").and_then(|()| Ok(Type::Map(self.parse(depth)?.into()))),
            _ => {
                let mut fields = Columns::new();
                while fields.is_empty() || self.eat(",") {
                    let name = self.field_name();
                    self.eat(":");
                    fields.push((name, self.parse(depth)?));
                }
                Ok(Type::Struct(fields))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aliases_name_the_same_types() {
        for (alias, name) in [
            ("VARCHAR(20)", "string"),
            ("double precision", "double"),
            ("numeric(5)", "decimal(5,0)"),
            ("timestamp(3) with time zone", "timestamptz(3)"),
            ("TIMESTAMP WITHOUT TIME ZONE", "timestamp(6)"),
            ("row<a: list<long>, b map<text, bool>>", "struct<a array<bigint>, b map<string,boolean>>"),
        ] {
            assert_eq!(alias.parse::<Type>().unwrap().to_string(), name);
        }
    }

    #[test]
    fn bad_types_are_refused_with_the_reason() {
        let deep = "array<".repeat(100_000);
        for (text, reason) in
            [("decimal", "precision"), ("map<int,int>", "keys"), ("array<int", "`>`"), (&deep, "16 deep")]
        {
            assert!(text.parse::<Type>().unwrap_err().contains(reason), "{reason}");
        }
    }
}
