//! Turns a condition into filters on partition paths, files and row groups. When in doubt, they keep.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, StringArray};
use arrow::datatypes::SchemaRef;
use datafusion::common::pruning::PruningStatistics;
use datafusion::common::{Column, ScalarValue};
use datafusion::physical_expr::utils::{Guarantee, LiteralGuarantee, collect_columns};
use datafusion::physical_optimizer::pruning::PruningPredicateBuilder;
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;

use super::dialect::Evaluator;
use super::{Coverage, DAY, InputTime, Micros, micros_of};
use crate::hudi::base_file::ParquetFile;
use crate::hudi::config::TableConfig;
use crate::hudi::keygen::KeyGenerator;
use crate::hudi::scan::{Bounds, BoundsFilter, BoundsTest, ColumnBounds, PartitionFilter, Pruning};
use crate::hudi::schema::conform_array;

/// `schema` is what `condition` was compiled for.
pub fn pruning(condition: &Evaluator, schema: SchemaRef, config: &TableConfig) -> Pruning {
    if !condition.is_small() {
        return Pruning::default();
    }
    let condition = condition.physical.clone();
    let columns = collect_columns(&condition).iter().map(|column| column.name().to_owned()).collect();
    let Ok(predicate) = PruningPredicateBuilder::new().with_file_schema(schema.clone()).try_build(condition) else {
        return Pruning::default();
    };
    let values = predicate.literal_guarantees().iter().filter_map(listed_values).collect();
    let may_match: BoundsTest =
        Arc::new(move |bounds| predicate.prune(bounds).unwrap_or_else(|_| vec![true; bounds.containers]));
    Pruning { values, ..by_bounds(BoundsFilter { columns, may_match }, schema, config) }
}

/// Rules out what has no row whose time in `column` is within `coverage`. The column `day` has the date of that time.
pub fn pruning_by_time(coverage: &Coverage, time: &InputTime, schema: &SchemaRef, config: &TableConfig) -> Pruning {
    let (coverage, time) = (coverage.clone(), time.clone());
    let columns: Vec<_> = time.day.iter().chain([&time.column]).cloned().collect();
    let places: Vec<_> = columns.iter().filter_map(|name| schema.index_of(name).ok()).collect();
    let Ok(schema) = schema.project(&places).map(Arc::new) else { return Pruning::default() };
    let may_match: BoundsTest = Arc::new(move |bounds| {
        let mut may_match = vec![true; bounds.containers];
        for column in &bounds.columns {
            let (Ok(least), Ok(greatest)) = (micros_of(&column.least), micros_of(&column.greatest)) else { continue };
            let rest_of_day = if time.day.as_ref() == Some(&column.name) { DAY - 1 } else { 0 };
            let containers = least.iter().zip(&greatest).zip(&column.nulls);
            for (may_match, ((least, greatest), nulls)) in may_match.iter_mut().zip(containers) {
                let (least, greatest) = (least.unwrap_or(Micros::MIN), greatest.unwrap_or(Micros::MAX));
                let overlaps =
                    |(first, last): &(_, _)| least <= *last && *first <= greatest.saturating_add(rest_of_day);
                *may_match &= coverage.ranges.iter().any(overlaps) || (coverage.has_nulls && nulls != Some(0));
            }
        }
        may_match
    });
    by_bounds(BoundsFilter { columns, may_match }, schema, config)
}

fn by_bounds(filter: BoundsFilter, schema: SchemaRef, config: &TableConfig) -> Pruning {
    let (by_path, path_schema, generator) = (filter.may_match.clone(), schema.clone(), config.key_generator());
    let partitions = move |path: &str| by_path(&partition_bounds(&generator, &path_schema, path))[0];
    let by_footer = filter.may_match.clone();
    let row_groups = move |file: &ParquetFile| by_footer(&row_group_bounds(file, &schema));
    Pruning {
        partitions: config.has_plain_generator().then(|| Arc::new(partitions) as PartitionFilter),
        files: Some(filter),
        row_groups: Some(Arc::new(row_groups)),
        values: Vec::new(),
    }
}

/// A column, and the only values with which a row can match.
fn listed_values(guarantee: &LiteralGuarantee) -> Option<(String, ArrayRef)> {
    let values = guarantee.literals.iter().filter(|value| !value.is_null()).cloned();
    let values = ScalarValue::iter_to_array(values).ok().filter(|_| guarantee.guarantee == Guarantee::In)?;
    Some((guarantee.column.name.clone(), values))
}

fn partition_bounds(generator: &KeyGenerator, schema: &SchemaRef, path: &str) -> Bounds {
    let column = |(name, text): (&str, String)| {
        let data_type = schema.field_with_name(name).ok()?.data_type();
        let text: ArrayRef = Arc::new(StringArray::from(vec![text]));
        let value = conform_array(&text, data_type).ok().filter(|_| KeyGenerator::can_partition(data_type))?;
        Some(ColumnBounds { name: name.to_owned(), least: value.clone(), greatest: value, nulls: vec![0].into() })
    };
    Bounds {
        containers: 1,
        columns: generator.partition_values(path).into_iter().filter_map(column).collect(),
        rows: None,
    }
}

fn row_group_bounds(file: &ParquetFile, schema: &SchemaRef) -> Bounds {
    let (groups, physical) = (file.metadata().row_groups(), file.metadata().file_metadata().schema_descr());
    // Parquet's bounds leave NaN out, which SQL takes for the greatest value.
    let usable =
        schema.fields().iter().filter(|field| !field.data_type().is_floating() && !field.data_type().is_nested());
    let columns = usable.filter_map(|field| {
        let converter = StatisticsConverter::try_new(field.name(), file.schema(), physical)
            .ok()?
            .with_missing_null_counts_as_zero(false);
        // The bounds of numbers say nothing about their order as text.
        let is_text = |data_type| data_type == &arrow::datatypes::DataType::Utf8;
        let typed = |bounds: ArrayRef| {
            conform_array(&bounds, field.data_type())
                .ok()
                .filter(|_| is_text(converter.arrow_field().data_type()) == is_text(field.data_type()))
        };
        Some(ColumnBounds {
            name: field.name().clone(),
            least: typed(converter.row_group_mins(groups).ok()?)?,
            greatest: typed(converter.row_group_maxes(groups).ok()?)?,
            nulls: converter.row_group_null_counts(groups).ok()?,
        })
    });
    Bounds {
        containers: groups.len(),
        columns: columns.collect(),
        rows: Some(groups.iter().map(|group| group.num_rows() as u64).collect()),
    }
}

impl Bounds {
    fn column(&self, column: &Column) -> Option<&ColumnBounds> {
        self.columns.iter().find(|bounds| bounds.name == column.name)
    }
}

impl PruningStatistics for Bounds {
    fn min_values(&self, column: &Column) -> Option<ArrayRef> {
        Some(self.column(column)?.least.clone())
    }

    fn max_values(&self, column: &Column) -> Option<ArrayRef> {
        Some(self.column(column)?.greatest.clone())
    }

    fn num_containers(&self) -> usize {
        self.containers
    }

    fn null_counts(&self, column: &Column) -> Option<ArrayRef> {
        Some(Arc::new(self.column(column)?.nulls.clone()))
    }

    fn row_counts(&self) -> Option<ArrayRef> {
        Some(Arc::new(self.rows.clone()?))
    }

    fn contained(&self, _: &Column, _: &HashSet<ScalarValue>) -> Option<BooleanArray> {
        None
    }
}
