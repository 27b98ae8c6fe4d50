//! The type in which values of several types meet, where DataFusion's choice loses some of them.
//!
//! It turns a float into a decimal, and a date or a text into nanoseconds, which end in the year 2262.

use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::{Expr, ExprSchemable, cast, lit};

/// The type of a value, or of the elements of a list.
pub fn element_type(data_type: &DataType) -> &DataType {
    match data_type {
        DataType::List(element) => element_type(element.data_type()),
        other => other,
    }
}

fn with_element_type(data_type: &DataType, wanted: DataType) -> DataType {
    let DataType::List(element) = data_type else { return wanted };
    let inner = with_element_type(element.data_type(), wanted);
    DataType::List(Arc::new(element.as_ref().clone().with_data_type(inner)))
}

/// The types to cast values of these types to, from which DataFusion finds a common one that is right.
pub fn meeting_types(types: &[DataType]) -> Vec<DataType> {
    let elements = || types.iter().map(element_type);
    let float = [DataType::Float64, DataType::Float32].into_iter().find(|float| elements().any(|own| own == float));
    let zone = elements().filter_map(zone_of).max();
    let meeting = |own: &DataType| match (element_type(own), &float, zone) {
        (element, Some(float), _) if element.is_decimal() => with_element_type(own, float.clone()),
        (element, _, Some(zone)) if element.is_string() || *element == DataType::Date32 => {
            with_element_type(own, DataType::Timestamp(TimeUnit::Microsecond, zone.clone()))
        }
        (DataType::Timestamp(TimeUnit::Nanosecond, zone), ..) => {
            with_element_type(own, DataType::Timestamp(TimeUnit::Microsecond, zone.clone()))
        }
        _ => own.clone(),
    };
    types.iter().map(meeting).collect()
}

fn zone_of(data_type: &DataType) -> Option<&Option<Arc<str>>> {
    match data_type {
        DataType::Timestamp(_, zone) => Some(zone),
        _ => None,
    }
}

/// Casts expressions whose values meet, as in a comparison or the branches of a `CASE`.
pub fn meet<'a>(exprs: impl IntoIterator<Item = &'a mut Expr>, schema: &DFSchema) -> Result<()> {
    let exprs: Vec<_> = exprs.into_iter().collect();
    let types = exprs.iter().map(|expr| expr.get_type(schema)).collect::<Result<Vec<_>>>()?;
    for ((expr, own), wanted) in exprs.into_iter().zip(&types).zip(meeting_types(&types)) {
        convert(expr, own, &wanted);
    }
    Ok(())
}

/// Casts an expression, unless it has the type. A decimal literal becomes the float that is nearest to it.
pub fn convert(expr: &mut Expr, own: &DataType, wanted: &DataType) {
    if own == wanted {
        return;
    }
    if let Expr::Literal(ScalarValue::Decimal128(Some(digits), _, scale), _) = expr
        && wanted.is_floating()
    {
        *expr = lit(format!("{digits}e{}", -i32::from(*scale)));
    }
    *expr = cast(std::mem::take(expr), wanted.clone());
}
