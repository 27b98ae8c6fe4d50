//! `GROUP BY`: every aggregate adds to its group's [`Sums`], and differential totals those.

use std::rc::Rc;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Decimal128Array, Float64Array, Int64Array};
use arrow::compute::{SortOptions, cast};
use arrow::datatypes::{DataType, Decimal128Type, FieldRef, Float64Type, Int64Type, SchemaRef, UInt64Type, i256};
use differential_dataflow::AsCollection;
use differential_dataflow::operators::{CountTotal, ThresholdTotal};
use foldhash::HashMap;
use timely::dataflow::operators::ToStream;
use timely::dataflow::operators::vec::Map;

use super::arrange::counted;
use super::context::{Collection, Deltas, OperatorContext};
use super::delta::{Delta, Faults, batch};
use super::row::{Codec, PackedRow};
use super::sums::{Slot, Sums};
use super::top::{GroupMember, first_rows};
use crate::base::error::Result;
use crate::format::render::describe_row;
use crate::sql::plan::{Aggregate, AggregateKind};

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
    let mut sums = context.encode(deltas.clone(), move |delta, give| {
        let (key, arguments) = delta.rows.columns().split_at(own.key_columns);
        let is_plain =
            |(slot, _): &(usize, _)| !own.aggregates[*slot].is_distinct && !is_extreme(own.aggregates[*slot]);
        own.add_up(key, arguments.iter().enumerate().filter(is_plain), &delta.diffs, true, give)
    });
    for (slot, aggregate) in
        aggregates.iter().enumerate().filter(|(_, aggregate)| aggregate.is_distinct || is_extreme(**aggregate))
    {
        let members = grouping.members(context, deltas.clone(), slot);
        sums = sums.concat(match is_extreme(*aggregate) {
            true => extremes(context, members, slot as Slot),
            false => grouping.distinct_sums(context, members, slot)?,
        });
    }
    if is_total {
        let mut always = Sums::default();
        always.add_rows(1);
        sums = sums
            .concat((scope.index() == 0).then(|| (PackedRow::default(), 0, always)).to_stream(scope).as_collection());
    }
    let totals = counted(context, sums, Sums::heap_bytes);
    if aggregates.is_empty() {
        let present = |sums: &Sums| i64::from(*sums != Sums::default());
        let keys = totals.threshold_semigroup(move |_, new, old| {
            Some(present(new) - old.map_or(0, present)).filter(|diff| *diff != 0)
        });
        return Ok(context.decode(keys, move |keys, diffs, _| {
            Delta::new(&grouping.output, grouping.key.decode(keys.iter().map(|key| &**key))?, diffs)
        }));
    }
    Ok(context.decode(totals.count_total_core(), move |groups, diffs, faults| grouping.finish(&groups, diffs, faults)))
}

fn extremes<'scope>(
    context: &OperatorContext,
    members: Collection<'scope, GroupMember>,
    slot: Slot,
) -> Collection<'scope, PackedRow, Sums> {
    let as_sums = move |((member, _), step, diff): ((GroupMember, _), _, _)| {
        (PackedRow::new(member.key()), step, Sums::of_extreme(slot, PackedRow::new(member.rest()), diff))
    };
    first_rows(context, members, 1).inner.map(as_sums).as_collection()
}

impl Grouping {
    /// Gives each group of a batch once. `arguments` come with their slots.
    fn add_up<'a>(
        &self,
        key: &[ArrayRef],
        arguments: impl Iterator<Item = (usize, &'a ArrayRef)>,
        diffs: &[i64],
        counts_rows: bool,
        give: &mut dyn FnMut(PackedRow, Sums),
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
        places.into_iter().for_each(|(key, group)| give(PackedRow::new(key), std::mem::take(&mut groups[group])));
        Ok(())
    }

    /// The values of one aggregate that are not null, each with its group's key.
    fn members<'scope>(
        self: &Rc<Self>,
        context: &OperatorContext,
        deltas: Deltas<'scope>,
        slot: usize,
    ) -> Collection<'scope, GroupMember> {
        let own = self.clone();
        context.encode(deltas, move |delta, give| {
            let (key, arguments) = delta.rows.columns().split_at(own.key_columns);
            let (keys, values) = (own.key.encode_keys(key)?, own.values[slot].encode_keys(&arguments[slot..=slot])?);
            let nulls = arguments[slot].logical_nulls();
            for row in (0..delta.diffs.len()).filter(|row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(*row))) {
                give(GroupMember::new(keys.row(row), values.row(row)), delta.diffs[row]);
            }
            Ok(())
        })
    }

    fn distinct_sums<'scope>(
        self: &Rc<Self>,
        context: &OperatorContext,
        members: Collection<'scope, GroupMember>,
        slot: usize,
    ) -> Result<Collection<'scope, PackedRow, Sums>> {
        let columns: Vec<_> = (0..self.key_columns).chain([self.key_columns + slot]).collect();
        let schema = Arc::new(self.input.project(&columns)?);
        // The value is encoded with its nulls last, but is never null.
        let (codec, own) = (Codec::new(schema.fields())?, self.clone());
        let distinct = counted(context, members.map(GroupMember::into_row), |_| 0).distinct_total_core::<i64>();
        let deltas = context.decode(distinct, move |rows, diffs, _| {
            Delta::new(&schema, codec.decode(rows.iter().map(|row| &**row))?, diffs)
        });
        Ok(context.encode(deltas, move |delta, give| {
            let (key, value) = delta.rows.columns().split_at(own.key_columns);
            own.add_up(key, value.iter().map(|values| (slot, values)), &delta.diffs, false, give)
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
