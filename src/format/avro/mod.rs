//! Avro. The usual messages of a topic go straight into columns. Any other datum is written out as JSON in Kafka
//! Connect's style, so both share every conversion, and a bad record can be read by people.

mod datum;
mod default;
mod framed;

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

pub(super) use self::datum::greatest_end;
pub use self::framed::{Lookup, RegisteredSchemas, framed};
use super::encoding::Encoding;
use super::event::connect::{list, logical};
use super::shape::{FieldSchemas, ValueSchema};
use super::types::{MAX_COLUMNS, Type};
pub use crate::hudi::avro_binary::AvroInput;

/// A few named types that use each other can stand for any number of fields.
const MAX_PARTS: usize = 100_000;

/// A parsed Avro schema, by which data are written out as JSON.
pub struct Schema {
    pub(super) root: Arc<Node>,
    /// Those of the record. There are none if the datum is a single value.
    fields: Arc<FieldSchemas>,
}

/// Schemas are parsed once and shared, so their addresses tell them apart.
impl PartialEq for Schema {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

/// A type of Avro's, without its logical type.
pub(super) enum Node {
    Null,
    Boolean,
    Integer,
    Float,
    Double,
    Bytes,
    String,
    Fixed(usize),
    /// Symbols and names are JSON strings.
    Enum(Vec<String>),
    Array(Arc<Node>),
    Map(Arc<Node>),
    Union(Vec<Arc<Node>>),
    Record(Vec<(String, Arc<Node>)>),
}

#[derive(Clone)]
struct Parsed {
    node: Arc<Node>,
    shape: ValueSchema,
    parts: usize,
}

impl Schema {
    /// `references` define the named types that `text` uses, each before its first use.
    pub fn parse(text: &str, references: &[String]) -> Result<Self, String> {
        let texts = references.iter().map(String::as_str).chain([text]);
        let is_mysql = ["mysql", "mariadb"].iter().any(|name| text.contains(&format!("io.debezium.connector.{name}")));
        let mut parser = Parser { named: HashMap::new(), is_mysql };
        let mut last = None;
        for text in texts {
            last = Some(parser.parse(&serde_json::from_str(text).map_err(|error| error.to_string())?, "")?);
        }
        let Parsed { node, shape, .. } = last.ok_or("it is empty")?;
        let fields = if matches!(shape.ty, Type::Struct(_)) { shape.parts } else { Vec::new() };
        Ok(Self { root: node, fields: fields.into() })
    }

    /// Those of the record, or of the rows within it if it `may_be_envelope`.
    pub(super) fn row_fields(&self, may_be_envelope: bool) -> Arc<FieldSchemas> {
        let is_image =
            |(name, shape): &&(String, ValueSchema)| may_be_envelope && name == "after" && !shape.parts.is_empty();
        self.fields.iter().find(is_image).map_or_else(|| self.fields.clone(), |(_, image)| image.parts.clone().into())
    }

    /// Takes one datum from `input`.
    pub fn write_json(&self, input: &mut AvroInput, json: &mut Vec<u8>) -> Result<(), String> {
        let start = json.len();
        let end = datum::greatest_end(start, input.0.len());
        input.write_json(&self.root, json, end).map_err(|why| {
            json.truncate(start);
            format!("the Avro datum does not fit its schema: {why}")
        })
    }
}

struct Parser {
    named: HashMap<String, Parsed>,
    is_mysql: bool,
}

impl Parser {
    fn parse(&mut self, schema: &Value, namespace: &str) -> Result<Parsed, String> {
        let parsed = match schema {
            Value::String(name) => self.by_name(name, namespace)?,
            Value::Array(branches) => {
                let branches = branches.iter().map(|one| self.parse(one, namespace)).collect::<Result<Vec<_>, _>>()?;
                let values: Vec<_> = branches.iter().filter(|branch| !matches!(*branch.node, Node::Null)).collect();
                let is = |types: [Type; 2]| values.iter().all(|value| types.contains(&value.shape.ty));
                let mut shape = match values[..] {
                    [only] => only.shape.clone(),
                    [_, _] if is([Type::Int, Type::Bigint]) => Type::Bigint.into(),
                    [_, _] if is([Type::Float, Type::Double]) => Type::Double.into(),
                    _ => Type::String.into(),
                };
                shape.is_nullable = values.len() < branches.len();
                let parts = branches.iter().map(|branch| branch.parts).sum();
                Parsed {
                    node: Node::Union(branches.into_iter().map(|branch| branch.node).collect()).into(),
                    shape,
                    parts,
                }
            }
            Value::Object(_) => self.complex(schema, namespace)?,
            _ => return Err(format!("{schema} is no type")),
        };
        if parsed.parts > MAX_PARTS { Err(format!("it has more than {MAX_PARTS} parts")) } else { Ok(parsed) }
    }

    fn by_name(&self, name: &str, namespace: &str) -> Result<Parsed, String> {
        let (node, ty) = match name {
            "null" => (Node::Null, Type::String),
            "boolean" => (Node::Boolean, Type::Boolean),
            "int" => (Node::Integer, Type::Int),
            "long" => (Node::Integer, Type::Bigint),
            "float" => (Node::Float, Type::Float),
            "double" => (Node::Double, Type::Double),
            "bytes" => (Node::Bytes, Type::Binary),
            "string" => (Node::String, Type::String),
            _ => {
                let known = self.named.get(&format!("{namespace}.{name}")).or(self.named.get(name)).cloned();
                return known
                    .ok_or_else(|| format!("the type `{name}` is unknown, or holds itself, which no table can"));
            }
        };
        Ok(Parsed { node: node.into(), shape: ty.into(), parts: 1 })
    }

    fn complex(&mut self, schema: &Value, namespace: &str) -> Result<Parsed, String> {
        let name = schema["name"].as_str().unwrap_or_default();
        let (namespace, own) =
            name.rsplit_once('.').unwrap_or((schema["namespace"].as_str().unwrap_or(namespace), name));
        let made = |node: Node, shape, parts| Parsed { node: node.into(), shape, parts };
        let mut parsed = match schema["type"].as_str() {
            Some("record" | "error") => {
                let (mut nodes, mut fields, mut all_parts) = (Vec::new(), Vec::new(), 1);
                if list(&schema["fields"]).len() > MAX_COLUMNS {
                    return Err(format!("a record has more than {MAX_COLUMNS} fields"));
                }
                for field in list(&schema["fields"]) {
                    let Parsed { node, mut shape, parts } = self.parse(&field["type"], namespace)?;
                    shape.default = node.as_datum(&field["default"]).filter(|default| !default.is_null());
                    nodes.push((field["name"].to_string(), node));
                    fields.push((field["name"].as_str().ok_or("a field has no name")?.to_owned(), shape));
                    all_parts += parts;
                    if all_parts > MAX_PARTS {
                        break;
                    }
                }
                made(Node::Record(nodes), ValueSchema::record(fields), all_parts)
            }
            Some("enum") => made(
                Node::Enum(list(&schema["symbols"]).iter().map(Value::to_string).collect()),
                Type::String.into(),
                1,
            ),
            Some("fixed") => made(
                Node::Fixed(schema["size"].as_u64().ok_or("a fixed has no size")? as usize),
                Type::Binary.into(),
                1,
            ),
            Some("array") => {
                let Parsed { node, shape, parts } = self.parse(&schema["items"], namespace)?;
                made(Node::Array(node), ValueSchema::array(shape), parts + 1)
            }
            Some("map") => {
                let Parsed { node, shape, parts } = self.parse(&schema["values"], namespace)?;
                made(Node::Map(node), ValueSchema::map(shape), parts + 1)
            }
            _ => self.parse(&schema["type"], namespace)?,
        };
        let connect_name = schema["connect.name"].as_str().unwrap_or_default();
        parsed.shape = match standard(schema).filter(|_| connect_name.is_empty()) {
            Some(shape) => shape,
            None => logical(parsed.shape, connect_name, &schema["connect.parameters"], self.is_mysql),
        };
        if !own.is_empty() {
            let full = if namespace.is_empty() { own.to_owned() } else { format!("{namespace}.{own}") };
            self.named.insert(full, parsed.clone());
        }
        Ok(parsed)
    }
}

/// The logical types of Avro's specification.
fn standard(schema: &Value) -> Option<ValueSchema> {
    let name = schema["logicalType"].as_str()?;
    let (kind, unit) = name.rsplit_once('-').unwrap_or((name, ""));
    let (digits, ticks) = match unit {
        "millis" => (3, Encoding::Ticks(1_000_000)),
        "micros" => (6, Encoding::Ticks(1000)),
        _ => (6, Encoding::Ticks(1)),
    };
    let number = |key: &str| schema[key].as_i64().and_then(|number| i32::try_from(number).ok());
    Some(match kind {
        "decimal" => {
            let scale = number("scale").unwrap_or(0);
            ValueSchema::decimal(number("precision")?, scale, Encoding::Decimal { scale })
        }
        "date" => ValueSchema::new(Type::Date, Encoding::Days),
        "time" => ValueSchema::new(Type::Time { digits: 6 }, ticks),
        "timestamp" | "local-timestamp" => {
            ValueSchema::new(Type::Timestamp { digits, zoned: kind == "timestamp" }, ticks)
        }
        _ => return None,
    })
}
