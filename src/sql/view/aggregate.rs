//! `GROUP BY`: every aggregate adds to its group's [`Sums`], which are totalled.

use std::rc::Rc;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Decimal128Array, Float64Array, Int64Array};
use arrow::compute::{SortOptions, cast};
use arrow::datatypes::{DataType, Decimal128Type, FieldRef, Float64Type, Int64Type, SchemaRef, UInt64Type, i256};
use foldhash::HashMap;
use timely::dataflow::operators::ToStream;

use super::context::{Deltas, OperatorContext};
use super::delta::{Delta, Faults, batch};
use super::groups::MemberEncoder;
use super::row::{Codec, PackedRow, RowBuffer};
use super::stateful::{Routed, Router};
use super::sums::{Slot, Sums};
use super::top::first_rows;
use super::totals::{Total, totals};
use crate::base::error::Result;
use crate::format::render::describe_row;
use crate::sql::plan::{Aggregate, AggregateKind};
use crate::state::Difference;

struct Grouping {
    key: Codec,
    key_columns: usize,
    aggregates: Vec<Aggregate>,
    /// For each aggregate, its argument's. That of `max` sorts backwards.
    values: Vec<Codec>,
    input: SchemaRef,
    output: SchemaRef,
}

fn is_extreme(aggregate: Aggregate) -> bool {
    matches!(aggregate.function, AggregateKind::Min | AggregateKind::Max)
}

/// The operator that keeps one row for each group. With `is_total`, there is one even if the input has no rows.
pub fn aggregate<'scope>(
    context: &OperatorContext,
    (deltas, input): (Deltas<'scope>, &SchemaRef),
    aggregates: &[Aggregate],
    is_total: bool,
    output: &SchemaRef,
) -> Result<Deltas<'scope>> {
    let (key, arguments) = input.fields().split_at(input.fields().len() - aggregates.len());
    let codec = |(field, aggregate): (&FieldRef, &Aggregate)| {
        Codec::ordered(std::slice::from_ref(field), |_| {
            SortOptions::new(aggregate.function == AggregateKind::Max, false)
        })
    };
    let grouping = Rc::new(Grouping {
        key: Codec::new(key)?,
        key_columns: key.len(),
        aggregates: aggregates.to_vec(),
        values: arguments.iter().zip(aggregates).map(codec).collect::<Result<_>>()?,
        input: input.clone(),
        output: output.clone(),
    });
    let (scope, own) = (deltas.scope(), grouping.clone());
    let mut sums = vec![context.route(deltas.clone(), 0, move |delta, router| {
        let (key, arguments) = delta.rows.columns().split_at(own.key_columns);
        let is_plain =
            |(slot, _): &(usize, _)| !own.aggregates[*slot].is_distinct && !is_extreme(own.aggregates[*slot]);
        own.add_up(key, arguments.iter().enumerate().filter(is_plain), &delta.diffs, true, router)
    })];
    for (slot, aggregate) in aggregates.iter().enumerate() {
        if is_extreme(*aggregate) {
            sums.push(grouping.extremes(context, deltas.clone(), slot));
        } else if aggregate.is_distinct {
            sums.push(grouping.distinct_sums(context, deltas.clone(), slot)?);
        }
    }
    if is_total {
        let mut always = Sums::default();
        always.add_rows(1);
        let once = (scope.index() == 0 && context.is_first(0)).then_some(always).to_stream(scope);
        sums.push(context.route(once, 0, |always, router| push(router, &[], &always, &mut Vec::new())));
    }
    Ok(totals(context, sums, move |totals: Vec<Total<Sums>>, faults| {
        if grouping.aggregates.is_empty() {
            return changed_keys(&totals, &grouping.key, &grouping.output);
        }
        let versions =
            totals.into_iter().flat_map(|Total { key, old, new }| [((key.clone(), old), -1), ((key, new), 1)]);
        let (groups, diffs): (Vec<_>, _) = versions.filter(|((_, sums), _)| *sums != Sums::default()).unzip();
        grouping.finish(&groups, diffs, faults)
    }))
}

/// Adds a difference to the total of a key. `value` is for its bytes.
fn push(router: &mut Router, key: &[u8], difference: &impl Difference, value: &mut Vec<u8>) -> Result<()> {
    difference.encode(value)?;
    router.push(key, &[value]);
    Ok(())
}

/// The keys that have come or gone.
fn changed_keys<D: Difference>(totals: &[Total<D>], codec: &Codec, schema: &SchemaRef) -> Result<Delta> {
    let (mut keys, present) = (RowBuffer::default(), |total: &D| i64::from(*total != D::default()));
    for Total { key, old, new } in totals.iter().filter(|total| present(&total.old) != present(&total.new)) {
        keys.push([key, &[]], present(new) - present(old));
    }
    keys.into_delta(codec, schema)
}

impl Grouping {
    /// Gives each group of a batch once. `arguments` come with their slots.
    fn add_up<'a>(
        &self,
        key: &[ArrayRef],
        arguments: impl Iterator<Item = (usize, &'a ArrayRef)>,
        diffs: &[i64],
        counts_rows: bool,
        router: &mut Router,
    ) -> Result<()> {
        let (keys, mut places) = (self.key.encode_keys(key)?, HashMap::default());
        let place = |row| {
            let next = places.len();
            *places.entry(keys.row(row)).or_insert(next)
        };
        let group_of: Vec<usize> = (0..diffs.len()).map(place).collect();
        let mut groups = vec![Sums::default(); places.len()];
        if counts_rows {
            group_of.iter().zip(diffs).for_each(|(group, diff)| groups[*group].add_rows(*diff));
        }
        for (slot, values) in arguments {
            let (function, slot, nulls) = (self.aggregates[slot].function, slot as Slot, values.logical_nulls());
            let mut each = |add: &dyn Fn(&mut Sums, usize, i64)| {
                for row in (0..diffs.len()).filter(|row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(*row))) {
                    groups[group_of[row]].add_count(slot, diffs[row]);
                    add(&mut groups[group_of[row]], row, diffs[row]);
                }
            };
            if function == AggregateKind::Count {
                each(&|_, _, _| {});
            } else if let Some(floats) = values.as_primitive_opt::<Float64Type>() {
                each(&|sums, row, diff| sums.add_float(slot, floats.value(row), diff));
            } else if let Some(decimals) = values.as_primitive_opt::<Decimal128Type>() {
                each(&|sums, row, diff| sums.add_integer(slot, decimals.value(row), diff));
            } else if let Some(unsigned) = values.as_primitive_opt::<UInt64Type>() {
                each(&|sums, row, diff| sums.add_integer(slot, unsigned.value(row).into(), diff));
            } else {
                let integers = values.as_primitive::<Int64Type>();
                each(&|sums, row, diff| sums.add_integer(slot, integers.value(row).into(), diff));
            }
        }
        let mut value = Vec::new();
        places.into_iter().try_for_each(|(key, group)| push(router, key, &groups[group], &mut value))
    }

    /// Gives `each` the values of one aggregate that are not null, each with its group's key and its difference.
    fn members(&self, delta: &Delta, slot: usize, mut each: impl FnMut(&[u8], &[u8], i64) -> Result<()>) -> Result<()> {
        let (key, arguments) = delta.rows.columns().split_at(self.key_columns);
        let (keys, values) = (self.key.encode_keys(key)?, self.values[slot].encode_keys(&arguments[slot..=slot])?);
        let nulls = arguments[slot].logical_nulls();
        let mut rows = (0..delta.diffs.len()).filter(|row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(*row)));
        rows.try_for_each(|row| each(keys.row(row), values.row(row), delta.diffs[row]))
    }

    fn extremes<'scope>(
        self: &Rc<Self>,
        context: &OperatorContext,
        deltas: Deltas<'scope>,
        slot: usize,
    ) -> Routed<'scope> {
        let (own, mut encoder) = (self.clone(), MemberEncoder::default());
        let members = context.route(deltas, 0, move |delta, router| {
            own.members(&delta, slot, |key, value, diff| encoder.push(router, key, [value, &[]], diff))
        });
        context.route(first_rows(context, members, 1), 0, move |ranked, router| {
            let mut value = Vec::new();
            for first in ranked {
                push(router, &first.key, &Sums::of_extreme(slot as Slot, first.row, first.diff), &mut value)?;
            }
            Ok(())
        })
    }

    fn distinct_sums<'scope>(
        self: &Rc<Self>,
        context: &OperatorContext,
        deltas: Deltas<'scope>,
        slot: usize,
    ) -> Result<Routed<'scope>> {
        let (own, mut member, mut copies) = (self.clone(), Vec::new(), Vec::new());
        let members = context.route(deltas, 0, move |delta, router| {
            own.members(&delta, slot, |key, value, diff| {
                key.clone_into(&mut member);
                member.extend_from_slice(value);
                push(router, &member, &diff, &mut copies)
            })
        });
        let columns: Vec<_> = (0..self.key_columns).chain([self.key_columns + slot]).collect();
        let schema = Arc::new(self.input.project(&columns)?);
        // The value is encoded with its nulls last, but is never null.
        let (codec, own) = (Codec::new(schema.fields())?, self.clone());
        let distinct =
            totals(context, vec![members], move |totals: Vec<Total<i64>>, _| changed_keys(&totals, &codec, &schema));
        Ok(context.route(distinct, 0, move |delta, router| {
            let (key, value) = delta.rows.columns().split_at(own.key_columns);
            own.add_up(key, value.iter().map(|values| (slot, values)), &delta.diffs, false, router)
        }))
    }

    fn finish(&self, groups: &[(PackedRow, Sums)], diffs: Vec<i64>, faults: &mut Faults) -> Result<Delta> {
        let mut columns = self.key.decode(groups.iter().map(|(key, _)| &**key))?;
        let keys = batch(
            &Arc::new(self.output.project(&(0..self.key_columns).collect::<Vec<_>>())?),
            columns.clone(),
            groups.len(),
        )?;
        let mut fits = vec![true; groups.len()];
        for slot in 0..self.aggregates.len() {
            let name = self.output.field(self.key_columns + slot).name();
            columns.push(self.values_of(slot, groups, &mut |group| {
                fits[group] = false;
                faults.add(
                    format!("`{name}` is too large for its type in the group {}", describe_row(&keys, group)),
                    diffs[group],
                );
            })?);
        }
        Delta::new(&self.output, columns, diffs)?.keep(&BooleanArray::from(fits))
    }

    /// `overflow` is told of each group whose value does not fit.
    fn values_of(
        &self,
        slot: usize,
        groups: &[(PackedRow, Sums)],
        overflow: &mut dyn FnMut(usize),
    ) -> Result<ArrayRef> {
        let [given, wanted] =
            [&self.input, &self.output].map(|schema| schema.field(self.key_columns + slot).data_type());
        let (function, codec, slot) = (self.aggregates[slot].function, &self.values[slot], slot as Slot);
        let all = groups.iter().map(|(_, sums)| sums);
        // The sum and what to divide it by, if the group has any value.
        let summed = all.clone().map(|sums| {
            (sums.count(slot) > 0).then(|| (sums, if function == AggregateKind::Avg { sums.count(slot) } else { 1 }))
        });
        let values: ArrayRef = match (function, wanted) {
            (AggregateKind::Count, _) => Arc::new(Int64Array::from_iter_values(all.map(|sums| sums.count(slot)))),
            (AggregateKind::Min | AggregateKind::Max, _) => {
                let null = codec.nulls()?;
                codec.decode(all.map(|sums| &**sums.extreme(slot).unwrap_or(&null)))?.swap_remove(0)
            }
            (_, DataType::Float64) => Arc::new(
                summed.map(|sum| sum.map(|(sums, count)| sums.float(slot) / count as f64)).collect::<Float64Array>(),
            ),
            _ => {
                let scale = |ty: &DataType| if let DataType::Decimal128(_, scale) = ty { *scale } else { 0 };
                let factor = i256::from_i128(10).wrapping_pow((scale(wanted) - scale(given)).max(0) as u32);
                let range = match wanted {
                    DataType::Decimal128(digits, _) => {
                        1 - 10i128.pow((*digits).into())..=10i128.pow((*digits).into()) - 1
                    }
                    DataType::UInt64 => 0..=u64::MAX.into(),
                    _ => i64::MIN.into()..=i64::MAX.into(),
                };
                let exact = |(group, sum): (usize, Option<(&Sums, i64)>)| {
                    let (sums, count) = sum?;
                    let value =
                        sums.integer(slot).checked_mul(factor).and_then(|sum| (sum / i256::from(count)).to_i128());
                    value.filter(|value| range.contains(value)).or_else(|| {
                        overflow(group);
                        None
                    })
                };
                Arc::new(
                    summed
                        .enumerate()
                        .map(exact)
                        .collect::<Decimal128Array>()
                        .with_precision_and_scale(38, scale(wanted))?,
                )
            }
        };
        Ok(cast(&values, wanted)?)
    }
}
