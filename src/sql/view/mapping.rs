//! A query that only maps and filters the rows of one table, and keeps its key. It needs no state.

use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::SchemaRef;

use super::delta::{Delta, Faults};
use super::sink::ResultLayout;
use super::{ViewOutput, to_table};
use crate::base::change::{ChangeBatch, Op};
use crate::base::error::{Error, Result};
use crate::hudi::schema::{conform, conform_array};
use crate::sql::plan::{PlanOperator, Program};
use crate::sql::scalar::ScalarExpression;

/// Turns an input's changes straight into the result's, without a dataflow.
pub struct Mapping {
    program: Arc<Program>,
    shape: ResultLayout,
    to_table: Vec<ScalarExpression>,
    /// The input's columns that become those of the shape's key.
    key: SchemaRef,
}

impl Mapping {
    /// `None` for any other query.
    pub fn new(program: &Arc<Program>, shape: &ResultLayout) -> Result<Option<Self>> {
        let ([input], [kept], true) = (&program.inputs[..], &program.keys[..], program.is_linear()) else {
            return Ok(None);
        };
        let origin = |column: &usize| {
            let at = kept.iter().position(|name| name == shape.columns.field(*column).name())?;
            input.columns.index_of(input.key.as_ref()?.get(at)?).ok()
        };
        let key: Option<Vec<_>> = shape.key.iter().map(origin).collect();
        let Some(key) = key.filter(|key| key.len() == kept.len() && !input.is_append_only) else { return Ok(None) };
        let (key, to_table) = (Arc::new(input.columns.project(&key)?), to_table(program, &shape.columns)?);
        Ok(Some(Self { program: program.clone(), shape: shape.clone(), to_table, key }))
    }

    /// `changes` have one change for each key. A row that is filtered out is deleted, unless the table `is_empty`.
    pub fn apply(&self, changes: &ChangeBatch, is_empty: bool) -> Result<Vec<ViewOutput>> {
        // Each row's difference stands for its place, and so tells which rows are left.
        let places = Delta {
            rows: conform(&changes.rows, &self.program.inputs[0].columns)?,
            diffs: (1..=changes.ops.len() as i64).collect(),
        };
        let is_upsert: Vec<_> = changes.ops.iter().map(|op| *op == Op::Upsert).collect();
        let (mut parts, mut faults) = (vec![places.keep(&is_upsert.into())?], Faults::default());
        let mut pass = |each: &dyn Fn(Delta, &mut Faults) -> Result<Vec<Delta>>| {
            for part in std::mem::take(&mut parts) {
                parts.extend(each(part, &mut faults)?);
            }
            Ok::<_, Error>(())
        };
        for node in &self.program.graph.nodes {
            match &node.operator {
                PlanOperator::Project(_, scalars) => pass(&|part, faults| part.project(scalars, &node.schema, faults))?,
                PlanOperator::Filter(_, condition) => pass(&|part, faults| part.filter(condition, faults))?,
                _ => {}
            }
        }
        pass(&|part, faults| part.project(&self.to_table, &self.shape.columns, faults))?;
        let failed = faults.into_failed_rows(self.program.leaves_rows_out)?;
        let mut is_gone = vec![!is_empty; changes.ops.len()];
        for place in parts.iter().flat_map(|part| &part.diffs) {
            is_gone[*place as usize - 1] = false;
        }
        let deletes =
            self.deletes(&filter_record_batch(&conform(&changes.rows, &self.key)?, &BooleanArray::from(is_gone))?)?;
        let upserts = parts.into_iter().map(|part| ChangeBatch::uniform(Op::Upsert, part.rows));
        let changes = std::iter::once(deletes).chain(upserts).filter(|changes| !changes.ops.is_empty());
        Ok(changes.map(ViewOutput::Changes).chain((!failed.is_empty()).then_some(ViewOutput::Failed(failed))).collect())
    }

    fn deletes(&self, keys: &RecordBatch) -> Result<ChangeBatch> {
        let typed = |(values, at): (_, &usize)| conform_array(values, self.shape.columns.field(*at).data_type());
        self.shape.deletes(
            &keys.columns().iter().zip(&self.shape.key).map(typed).collect::<Result<Vec<_>, _>>()?,
            keys.num_rows(),
        )
    }
}
