//! What a manifest says of a file's values, from its footer.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{
    DataType, Decimal128Type, Field, Fields, Float32Type, Float64Type, Int32Type, Int64Type, TimeUnit,
};
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use serde::{Deserialize, Serialize};

use super::schema::FieldIds;
use crate::base::error::{Error, Result};
use crate::hudi::base_file::ParquetFile;
use crate::hudi::schema::conform_array;

/// As in Iceberg's own writers, later columns get no bounds.
const MAX_COLUMNS: usize = 100;

/// One value of a primitive type. Only those of one type compare.
#[derive(Clone, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Literal {
    Boolean(bool),
    Int(i32),
    Long(i64),
    Float(f32),
    Double(f64),
    Decimal(i128),
    Bytes(Vec<u8>),
}

impl Literal {
    /// `None` for a null.
    pub fn of(values: &ArrayRef, row: usize) -> Result<Option<Self>> {
        if values.is_null(row) {
            return Ok(None);
        }
        let value = values.slice(row, 1);
        let long = || Ok::<_, Error>(conform_array(&value, &DataType::Int64)?.as_primitive::<Int64Type>().value(0));
        Ok(Some(match value.data_type() {
            DataType::Boolean => Self::Boolean(value.as_boolean().value(0)),
            DataType::Int32 | DataType::Date32 | DataType::Time32(_) => {
                Self::Int(conform_array(&value, &DataType::Int32)?.as_primitive::<Int32Type>().value(0))
            }
            DataType::Timestamp(TimeUnit::Millisecond, _) => Self::Long(long()?.saturating_mul(1000)),
            DataType::Int64 | DataType::Time64(_) | DataType::Timestamp(..) => Self::Long(long()?),
            DataType::Float32 => Self::Float(value.as_primitive::<Float32Type>().value(0)),
            DataType::Float64 => Self::Double(value.as_primitive::<Float64Type>().value(0)),
            DataType::Decimal128(..) => Self::Decimal(value.as_primitive::<Decimal128Type>().value(0)),
            _ => Self::Bytes(conform_array(&value, &DataType::Binary)?.as_binary::<i32>().value(0).to_vec()),
        }))
    }

    /// In Iceberg's serialization of a single value.
    pub fn to_bytes(&self) -> Vec<u8> {
        match self {
            Self::Boolean(value) => vec![u8::from(*value)],
            Self::Int(value) => value.to_le_bytes().into(),
            Self::Long(value) => value.to_le_bytes().into(),
            Self::Float(value) => value.to_le_bytes().into(),
            Self::Double(value) => value.to_le_bytes().into(),
            Self::Decimal(unscaled) => num_bigint::BigInt::from(*unscaled).to_signed_bytes_be(),
            Self::Bytes(bytes) => bytes.clone(),
        }
    }

    /// SQL takes both zeros for one value, and Iceberg does not.
    fn with_zero(self, zero: f32) -> Self {
        match self {
            Self::Float(0.0) => Self::Float(zero),
            Self::Double(0.0) => Self::Double(zero.into()),
            other => other,
        }
    }
}

/// The least and the greatest of some values of one type.
pub fn range_of<'a>(values: impl Iterator<Item = &'a Literal>) -> Option<(&'a Literal, &'a Literal)> {
    values.fold(None, |range, value| {
        let (least, greatest) = range.unwrap_or((value, value));
        Some((if value < least { value } else { least }, if value > greatest { value } else { greatest }))
    })
}

/// One column of a file.
#[derive(Clone, Serialize, Deserialize)]
pub struct ColumnMetrics {
    pub id: i32,
    pub nulls: Option<u64>,
    /// Set if it is a float column, and has no NaN.
    pub lacks_nan: bool,
    pub bounds: Option<Bounds>,
}

/// Serialized, and not always among the values.
#[derive(Clone, Serialize, Deserialize)]
pub struct Bounds {
    pub lower: Vec<u8>,
    pub upper: Vec<u8>,
}

/// Those of the primitive `columns` that the file has.
pub fn column_metrics(file: &ParquetFile, columns: &Fields, ids: &FieldIds) -> Result<Vec<ColumnMetrics>> {
    let has_values = |field: &&_| file.schema().column_with_name(Field::name(field)).is_some();
    let primitive = columns.iter().map(AsRef::as_ref).filter(|field: &&Field| !field.data_type().is_nested());
    let with_id =
        primitive.take(MAX_COLUMNS).filter(has_values).filter_map(|field| Some((field, ids.of(field.name())?)));
    with_id.map(|(field, id)| metrics_of(file, field, id)).collect()
}

fn metrics_of(file: &ParquetFile, field: &Field, id: i32) -> Result<ColumnMetrics> {
    let (footer, groups) = (file.metadata().file_metadata(), file.metadata().row_groups());
    let converter = StatisticsConverter::try_new(field.name(), file.schema(), footer.schema_descr())?;
    let of_groups: Vec<_> = groups
        .iter()
        .map(|group| converter.parquet_column_index().and_then(|at| group.column(at).statistics()))
        .collect();
    let nulls: Vec<_> = of_groups.iter().map(|own| own.and_then(|own| own.null_count_opt())).collect();
    let with_values = || (0..groups.len()).filter(|at| nulls[*at] != Some(file.rows_in(*at) as u64));
    let is_float = field.data_type().is_floating();
    let lacks_nan = is_float && with_values().all(|at| of_groups[at].and_then(|own| own.nan_count_opt()) == Some(0));
    let mut metrics = ColumnMetrics { id, nulls: nulls.iter().copied().sum(), lacks_nan, bounds: None };
    if is_float && !lacks_nan {
        return Ok(metrics);
    }
    let least = conform_array(&converter.row_group_mins(groups)?, field.data_type())?;
    let greatest = conform_array(&converter.row_group_maxes(groups)?, field.data_type())?;
    let both = with_values().flat_map(|at| [Literal::of(&least, at), Literal::of(&greatest, at)]);
    let both: Option<Vec<_>> = both.collect::<Result<_>>()?;
    metrics.bounds = range_of(both.iter().flatten()).map(|(least, greatest)| Bounds {
        lower: least.clone().with_zero(-0.0).to_bytes(),
        upper: greatest.clone().with_zero(0.0).to_bytes(),
    });
    Ok(metrics)
}
