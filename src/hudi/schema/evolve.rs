//! Which changes of schema leave every stored row readable: added columns and wider numbers.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields, TimeUnit};

use super::{list_of, map_of, map_value};

/// The table's fields, widened where `wanted` is wider, then the fields that only `wanted` has.
/// A field that `wanted` lacks stays. With no `stored` fields, it gives those of a new table.
pub fn evolve(stored: &Fields, wanted: &Fields) -> Result<Fields, String> {
    let mut fields = stored.to_vec();
    for new in wanted {
        match fields.iter_mut().find(|old| old.name().eq_ignore_ascii_case(new.name())) {
            Some(old) if old.name() != new.name() => {
                return Err(format!("`{}` is spelled `{}` in the table", new.name(), old.name()));
            }
            Some(old) => *old = Arc::new(widen(old, new)?),
            None => fields.push(Arc::new(as_stored(new))),
        }
    }
    Ok(fields.into())
}

/// Like [`evolve`], but a field that cannot become exactly the wanted one is replaced by it. Also says
/// whether any was, in which case the stored rows no longer fit.
pub fn evolve_or_replace(stored: &Fields, wanted: &Fields) -> (Fields, bool) {
    let (mut fields, mut is_replaced) = (stored.to_vec(), false);
    for new in wanted {
        let Some(old) = fields.iter_mut().find(|old| old.name().eq_ignore_ascii_case(new.name())) else {
            fields.push(Arc::new(as_stored(new)));
            continue;
        };
        let stored_type = |field: &Field| type_name(as_stored(field).data_type());
        let is_exact = |field: &Field| field.name() == new.name() && stored_type(field) == stored_type(new);
        let widened = widen(old, new).ok().filter(is_exact);
        is_replaced |= widened.is_none();
        *old = Arc::new(widened.unwrap_or_else(|| as_stored(new)));
    }
    (fields.into(), is_replaced)
}

/// A new column as the table stores it: with timestamps in microseconds, as Spark writes no others.
pub fn as_stored(field: &Field) -> Field {
    let data_type = match field.data_type() {
        DataType::Timestamp(_, zone) => DataType::Timestamp(TimeUnit::Microsecond, zone.clone()),
        DataType::List(element) => list_of(as_stored(element)),
        DataType::Map(entries, _) => map_of(as_stored(map_value(entries))),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(|inner| as_stored(inner)).collect()),
        other => other.clone(),
    };
    field.clone().with_data_type(data_type)
}

/// `stored`, with each bigint as a time where `marked` has one. Another engine's write drops that mark.
pub fn with_times_of(stored: &Fields, marked: &Fields) -> Fields {
    let restore = |old: &FieldRef| match marked.find(old.name()) {
        Some((_, marked)) => with_time_of(old, marked),
        None => old.as_ref().clone(),
    };
    stored.iter().map(restore).collect()
}

fn with_time_of(stored: &Field, marked: &Field) -> Field {
    use DataType::*;
    let data_type = match (stored.data_type(), marked.data_type()) {
        (Int64, Time64(unit)) => Time64(*unit),
        (List(stored), List(marked)) => list_of(with_time_of(stored, marked)),
        (Map(stored, _), Map(marked, _)) => map_of(with_time_of(map_value(stored), map_value(marked))),
        (Struct(stored), Struct(marked)) => Struct(with_times_of(stored, marked)),
        (other, _) => other.clone(),
    };
    stored.clone().with_data_type(data_type)
}

fn widen(old: &Field, new: &Field) -> Result<Field, String> {
    use DataType::*;
    let inner = |why| format!("in `{}`, {why}", old.name());
    let data_type = match (old.data_type(), new.data_type()) {
        // Whether text holds numbers is the source's to say.
        (Utf8, Utf8) => return Ok(old.clone().with_metadata(new.metadata().clone())),
        (stored, wanted) if stored == wanted => stored.clone(),
        (Int32, Int64) | (Int64, Int32) => Int64,
        (Float32, Float64) | (Float64, Float32) => Float64,
        (Decimal128(p, scale), Decimal128(q, wanted_scale)) if scale == wanted_scale => Decimal128(*p.max(q), *scale),
        // Another engine's write drops the mark that tells a timestamp from a timestamptz.
        (Timestamp(unit, _), Timestamp(wanted_unit, zone)) if unit == wanted_unit || *unit == TimeUnit::Microsecond => {
            Timestamp(*unit, if old.metadata().is_empty() { zone.clone() } else { None })
        }
        (List(stored), List(wanted)) => list_of(widen(stored, wanted).map_err(inner)?),
        (Map(stored, _), Map(wanted, _)) => map_of(widen(map_value(stored), map_value(wanted)).map_err(inner)?),
        (Struct(stored), Struct(wanted)) => Struct(evolve(stored, wanted).map_err(inner)?),
        (stored, wanted) => {
            return Err(format!(
                "`{}` is {} in the table and cannot become {}",
                old.name(),
                type_name(stored),
                type_name(wanted)
            ));
        }
    };
    Ok(old.clone().with_data_type(data_type))
}

/// A type as a pipeline file spells it.
pub fn type_name(data_type: &DataType) -> String {
    match data_type {
        DataType::Boolean => "boolean".into(),
        DataType::Int32 => "int".into(),
        DataType::Int64 => "bigint".into(),
        DataType::Float32 => "float".into(),
        DataType::Float64 => "double".into(),
        DataType::Utf8 => "string".into(),
        DataType::Binary => "binary".into(),
        DataType::Decimal128(precision, scale) => format!("decimal({precision},{scale})"),
        DataType::Date32 => "date".into(),
        DataType::Time64(_) => "time".into(),
        DataType::Timestamp(unit, zone) => {
            format!("timestamp{}({})", if zone.is_some() { "tz" } else { "" }, *unit as u8 * 3)
        }
        DataType::List(element) => format!("array<{}>", type_name(element.data_type())),
        DataType::Map(entries, _) => format!("map<string,{}>", type_name(map_value(entries).data_type())),
        DataType::Struct(fields) => {
            let fields: Vec<_> = fields.iter().map(|f| format!("{} {}", f.name(), type_name(f.data_type()))).collect();
            format!("struct<{}>", fields.join(", "))
        }
        other => other.to_string(),
    }
}
