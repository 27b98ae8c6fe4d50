//! The JSON Schema of pipeline files, generated from the types that read them.

use std::borrow::Cow;

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use super::database::{AnyDatabase, MysqlSource, PostgresSource};
use super::datagen::DatagenSource;
use super::file::{AnySource, HudiSource, PipelineFile, SourceType};
use super::files::FilesSource;
use super::kafka::KafkaSource;
use super::messages::MessageKeys;

const VARIABLE: &str = r"\$\{";

/// The JSON Schema of a pipeline file, in draft 7 and with its subschemas inlined.
pub fn json_schema() -> Value {
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    let mut schema =
        settings.with_transform(RecursiveTransform(loosen)).into_generator().into_root_schema_for::<PipelineFile>();
    schema.insert("title".into(), "lakerace pipeline".into());
    schema.to_value()
}

/// Allows what the file's reader does: a variable for any value, a scalar for text, and text for a list.
fn loosen(schema: &mut Schema) {
    if let Some(choices) = schema.remove("oneOf") {
        schema.insert("anyOf".into(), choices);
    }
    schema.remove("format");
    let is_loose = schema.get("pattern").is_some_and(|pattern| pattern == VARIABLE);
    let Some(written) = schema.get("type").filter(|written| *written != "null" && !is_loose).cloned() else { return };
    let mut types = written.as_array().cloned().unwrap_or_else(|| vec![written]);
    let choices = ["enum", "const"].into_iter().find_map(|key| Some(json!({key: schema.remove(key)?})));
    let more: &[_] = match (types[0].as_str(), choices, schema.remove("pattern")) {
        (_, Some(choices), _) => {
            schema.insert("anyOf".into(), json!([choices, {"type": "string", "pattern": VARIABLE}]));
            &[]
        }
        (_, _, Some(Value::String(pattern))) => {
            schema.insert("pattern".into(), format!("{pattern}|{VARIABLE}").into());
            &[]
        }
        (Some("string"), ..) => &["number", "boolean"],
        (Some("array"), ..) => &["string", "null"],
        (Some("object"), ..) => &["null"],
        _ => {
            schema.insert("pattern".into(), VARIABLE.into());
            &["string"]
        }
    };
    types.retain(|known| !more.iter().any(|name| known == name));
    types.extend(more.iter().map(|name| Value::from(*name)));
    schema.insert("type".into(), types.into());
}

/// An entry under `sources`, whose keys depend on its `type`. Several structs read each.
pub struct Source;

impl JsonSchema for Source {
    fn schema_name() -> Cow<'static, str> {
        "Source".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let any = AnySource::json_schema(generator);
        let case = |kind: SourceType| {
            let parts: &[fn(&mut SchemaGenerator) -> Schema] = match kind {
                SourceType::Files => &[FilesSource::json_schema, MessageKeys::json_schema],
                SourceType::Kafka => &[KafkaSource::json_schema, MessageKeys::json_schema],
                SourceType::Postgres => &[AnyDatabase::json_schema, PostgresSource::json_schema],
                SourceType::Mysql => &[AnyDatabase::json_schema, MysqlSource::json_schema],
                SourceType::Hudi => &[HudiSource::json_schema],
                SourceType::Datagen => &[DatagenSource::json_schema],
            };
            let parts: Vec<_> = [any.clone()].into_iter().chain(parts.iter().map(|part| part(generator))).collect();
            let each = |key| parts.iter().filter_map(move |part| part.get(key));
            let properties: serde_json::Map<_, _> =
                each("properties").filter_map(Value::as_object).flat_map(Clone::clone).collect();
            let required: Vec<_> = each("required").filter_map(Value::as_array).flatten().collect();
            json!({
                "if": {"properties": {"type": {"const": kind.name()}}, "required": ["type"]},
                "then": {"properties": properties, "required": required, "additionalProperties": false},
            })
        };
        let mut schema = json_schema!({"allOf": SourceType::ALL.map(case)});
        schema.ensure_object().extend(any.as_object().cloned().unwrap_or_default());
        schema
    }
}
