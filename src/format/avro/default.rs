//! Turns a field's default, which a schema has in Avro's JSON encoding, into the JSON that a datum gets.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::{Map, Value};

use super::Node;

impl Node {
    /// `None` if `default` is no value of this type.
    pub(super) fn as_datum(&self, default: &Value) -> Option<Value> {
        match (self, default) {
            (Node::Null, Value::Null)
            | (Node::Boolean, Value::Bool(_))
            | (Node::Integer, Value::Number(_))
            | (Node::Float | Node::Double, Value::Number(_) | Value::String(_))
            | (Node::String | Node::Enum(_), Value::String(_)) => Some(default.clone()),
            // One character for each byte.
            (Node::Bytes | Node::Fixed(_), Value::String(text)) => {
                let bytes: Vec<u8> = text.chars().map(u8::try_from).collect::<Result<_, _>>().ok()?;
                Some(BASE64.encode(bytes).into())
            }
            (Node::Union(branches), _) => branches.iter().find_map(|branch| branch.as_datum(default)),
            (Node::Array(item), Value::Array(items)) => items.iter().map(|value| item.as_datum(value)).collect(),
            (Node::Map(item), Value::Object(entries)) => {
                let entry = |(key, value): (&String, &Value)| Some((key.clone(), item.as_datum(value)?));
                entries.iter().map(entry).collect::<Option<Map<_, _>>>().map(Value::Object)
            }
            (Node::Record(fields), Value::Object(given)) => {
                let mut record = Map::new();
                for (quoted, field) in fields {
                    let name: String = serde_json::from_str(quoted).ok()?;
                    if let Some(value) = given.get(&name) {
                        record.insert(name, field.as_datum(value)?);
                    }
                }
                Some(Value::Object(record))
            }
            _ => None,
        }
    }
}
