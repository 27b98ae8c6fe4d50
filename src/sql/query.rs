//! Queries over a warehouse, whose folders are tables. Nothing can be written this way.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use arrow::datatypes::{FieldRef, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{SchemaProvider, Session, TableFunctionImpl, TableProvider};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result as SqlResult, plan_datafusion_err, plan_err};
use datafusion::execution::context::SQLOptions;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion::physical_plan::{ExecutionPlan, Partitioning, execute_stream};
use datafusion::prelude::SessionContext;
use futures::StreamExt;

use super::dialect::{self, Evaluator, syntax, unsign_columns, with_deep_stack};
use super::expression::folds_names;
use super::functions::Functions;
use super::plan::{Program, Query, QueryInput};
use super::spilling::{self, JoinMethod};
use super::{planning_error, running_error};
use crate::base::error::{Error, Result};
use crate::hudi::Batches;
use crate::hudi::scan::{Pruning, Snapshot, in_parallel};
use crate::hudi::table::Table;
use crate::hudi::time::PointInTime;
use crate::storage::Storage;

/// The tables of one folder, as DataFusion finds them by name.
#[derive(Clone, Debug)]
pub struct Warehouse {
    folder: Storage,
    names: Vec<String>,
    as_of: Option<PointInTime>,
    has_meta_columns: bool,
    /// For a stage, its inputs in the order of `names`. The folder is then not read.
    inputs: Vec<Arc<dyn TableProvider>>,
}

impl Warehouse {
    /// Lists the folder's tables, without opening them. In an object store, any folder that is not hidden counts.
    pub fn open(folder: Storage, as_of: Option<PointInTime>, has_meta_columns: bool) -> Result<Self> {
        if !folder.is_remote() && !Path::new(folder.root()).is_dir() {
            return Err(Error::Usage(format!("--warehouse: {} is not a folder", folder.root())));
        }
        // Asking an object store about each folder would take long.
        let is_table = |name: &str| {
            if folder.is_remote() {
                !name.starts_with('.')
            } else {
                Path::new(&folder.full_path(name)).join(".hoodie").is_dir()
            }
        };
        let entries = folder.list("")?.into_iter().filter(|entry| entry.is_folder && is_table(&entry.name));
        let names = entries.map(|entry| entry.name).collect();
        Ok(Self { names, folder, as_of, has_meta_columns, inputs: Vec::new() })
    }

    /// Computes the query of a stage with `refresh`, over these snapshots of its inputs.
    pub fn refresh(program: &Program, snapshots: Vec<Snapshot>, memory: usize) -> Result<Batches> {
        let folder = snapshots.first().ok_or_else(|| Error::internal("a query has no input"))?.table.storage.clone();
        let scan = |(snapshot, input): (Snapshot, &QueryInput)| {
            Arc::new(Scan { snapshot, columns: input.marked_columns(), pruning: Pruning::default() }) as Arc<_>
        };
        let inputs = snapshots.into_iter().zip(&program.recipe.inputs).map(scan).collect();
        let names = Query::parse(&program.recipe.sql, true)?.tables;
        let warehouse = Self { folder, names, as_of: None, has_meta_columns: false, inputs };
        Ok(warehouse.query(&program.recipe.sql, memory)?.1)
    }

    /// Starts a query, and gives its columns and its batches as they are computed. Joins, sorts and aggregates spill
    /// to temporary files beyond `memory` bytes.
    pub fn query(self, sql: &str, memory: usize) -> Result<(SchemaRef, Batches)> {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        builder.thread_stack_size(Evaluator::THREAD_STACK_BYTES).enable_time();
        let runtime = builder.build().map_err(Error::internal)?;
        let known = format!("; the warehouse has: {}", self.names.join(", "));
        let mut rows = with_deep_stack(|| runtime.block_on(self.start(sql, memory))).map_err(|error| match error {
            Error::Usage(why) if why.starts_with("table ") && why.ends_with("not found") => {
                Error::Usage(why.replace("datafusion.public.", "") + &known)
            }
            other => other,
        })?;
        let schema = rows.schema();
        let next = move || Some(with_deep_stack(|| runtime.block_on(rows.next()))?.map_err(running_error));
        Ok((schema, Box::new(std::iter::from_fn(next))))
    }

    /// A hash join is faster, but cannot spill. So if one runs out of memory, the query begins again with merge joins.
    async fn start(self, sql: &str, memory: usize) -> Result<SendableRecordBatchStream> {
        let (plan, context) = self.clone().plan(sql, spilling::session(memory, JoinMethod::Hash)?).await?;
        let has_hash_join = plan.exists(|node| Ok(node.is::<HashJoinExec>())).map_err(planning_error)?;
        let rows = execute_stream(plan, context).map_err(planning_error)?;
        if !has_hash_join {
            return Ok(rows);
        }
        if let Some(rows) = spilling::unless_out_of_memory(rows).await {
            return Ok(rows);
        }
        let (plan, context) = self.plan(sql, spilling::session(memory, JoinMethod::SortMerge)?).await?;
        execute_stream(plan, context).map_err(planning_error)
    }

    async fn plan(self, sql: &str, session: SessionContext) -> Result<(Arc<dyn ExecutionPlan>, Arc<TaskContext>)> {
        let statement = if self.inputs.is_empty() {
            session.register_udtf("as_of", Arc::new(self.clone()));
            session.register_udtf("functions", Arc::new(Functions));
            syntax::parse_statement(sql)?
        } else {
            let schemas: Vec<_> = self.inputs.iter().map(|input| input.schema()).collect();
            let folds = folds_names(schemas.iter().flat_map(|schema| schema.fields()));
            session.state_ref().write().config_mut().options_mut().sql_parser.enable_ident_normalization = folds;
            Query::parse(sql, true)?.statement()?
        };
        let catalog = session.catalog("datafusion").ok_or_else(|| Error::internal("a session has no catalog"))?;
        catalog.register_schema("public", Arc::new(self)).map_err(planning_error)?;
        let written = dialect::plan_statement(&session.state(), statement).await?;
        let start = async {
            let read_only = SQLOptions::new().with_allow_ddl(false).with_allow_dml(false).with_allow_statements(false);
            read_only.verify_plan(&written)?;
            let (state, coerced) = session.execute_logical_plan(dialect::coerce_plan(written)?).await?.into_parts();
            let optimized = dialect::prepare_to_execute(state.optimize(&coerced)?)?;
            let physical = state.query_planner().create_physical_plan(&optimized, &state).await?;
            Ok((physical.transform_up(keep_batches_apart)?.data, state.task_ctx()))
        };
        start.await.map_err(planning_error)
    }

    /// A name is only ever compared with the listing, never made into a path.
    fn provider(&self, name: &str, as_of: Option<PointInTime>) -> Result<Option<Arc<dyn TableProvider>>> {
        let exact = self.names.iter().find(|known| *known == name);
        let Some(name) = exact.or_else(|| self.names.iter().find(|known| known.eq_ignore_ascii_case(name))) else {
            return Ok(None);
        };
        if let Some((_, input)) = self.names.iter().zip(&self.inputs).find(|(own, _)| *own == name) {
            return Ok(Some(input.clone()));
        }
        let Some(table) = Table::open_if_exists(&self.folder.within(name))? else { return Ok(None) };
        let as_of = as_of.map(|time| time.in_zone(table.config.zone));
        let snapshot = Snapshot::new(Arc::new(table), as_of)?;
        let columns = if self.has_meta_columns { snapshot.schema.stored() } else { snapshot.schema.columns() }.clone();
        Ok(Some(Arc::new(Scan { snapshot, columns, pruning: Pruning::default() })))
    }
}

/// A scan bounds the bytes of a batch. DataFusion would gather 8,192 rows from several, however wide they are.
fn keep_batches_apart(plan: Arc<dyn ExecutionPlan>) -> SqlResult<Transformed<Arc<dyn ExecutionPlan>>> {
    let is_narrow = |field: &FieldRef| field.data_type().is_primitive();
    if plan.schema().fields().iter().all(is_narrow) {
        return Ok(Transformed::no(plan));
    }
    // A batch that has this many rows or more passes whole.
    let least_rows = 1;
    if let Some(filter) = plan.downcast_ref::<FilterExec>() {
        return Ok(Transformed::yes(Arc::new(filter.with_batch_size(least_rows)?)));
    }
    match plan.downcast_ref::<RepartitionExec>() {
        Some(repartition) if matches!(repartition.partitioning(), Partitioning::RoundRobinBatch(_)) => {
            Ok(Transformed::yes(Arc::new(repartition.clone().with_batch_size(least_rows)?)))
        }
        _ => Ok(Transformed::no(plan)),
    }
}

#[async_trait]
impl SchemaProvider for Warehouse {
    fn table_names(&self) -> Vec<String> {
        self.names.clone()
    }

    async fn table(&self, name: &str) -> SqlResult<Option<Arc<dyn TableProvider>>> {
        Ok(self.provider(name, self.as_of)?)
    }

    fn table_exist(&self, name: &str) -> bool {
        self.names.iter().any(|known| known.eq_ignore_ascii_case(name))
    }
}

/// `as_of('orders', '2026-01-31T12:00:00Z')` is the table at that time.
impl TableFunctionImpl for Warehouse {
    fn call(&self, arguments: &[Expr]) -> SqlResult<Arc<dyn TableProvider>> {
        let texts: Vec<_> =
            arguments.iter().map(|argument| argument.as_literal().and_then(|value| value.try_as_str()?)).collect();
        let [Some(name), Some(time)] = texts[..] else {
            return plan_err!(
                "as_of takes a table's name and a time, both in quotes: as_of('orders', '2026-01-31T12:00:00Z')"
            );
        };
        let time = time.parse().map_err(|why| plan_datafusion_err!("{why}"))?;
        self.provider(name, Some(time))?.ok_or_else(|| plan_datafusion_err!("table '{name}' not found"))
    }
}

/// A table, and then one scan of it.
struct Scan {
    snapshot: Snapshot,
    columns: SchemaRef,
    pruning: Pruning,
}

impl fmt::Debug for Scan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.snapshot.table.storage.root())
    }
}

#[async_trait]
impl TableProvider for Scan {
    fn schema(&self) -> SchemaRef {
        self.columns.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> SqlResult<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&[usize]>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> SqlResult<Arc<dyn ExecutionPlan>> {
        let columns =
            projection.map_or(Ok(self.columns.clone()), |indices| self.columns.project(indices).map(Arc::new))?;
        let mut pruning = Pruning::default();
        if let Some(condition) = conjunction(filters.iter().cloned()) {
            let condition = session.create_physical_expr(condition, &DFSchema::try_from(self.columns.clone())?)?;
            pruning =
                super::pruning::pruning(&Evaluator::new(condition), self.columns.clone(), &self.snapshot.table.config);
        }
        let scan = Arc::new(Self { snapshot: self.snapshot.clone(), columns: columns.clone(), pruning });
        Ok(Arc::new(StreamingTableExec::try_new(columns, vec![scan], None, [], false, limit)?))
    }
}

impl PartitionStream for Scan {
    fn schema(&self) -> &SchemaRef {
        &self.columns
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let mut stream = RecordBatchReceiverStream::builder(self.columns.clone(), 2);
        let (sender, snapshot, columns, pruning) =
            (stream.tx(), self.snapshot.clone(), self.columns.clone(), self.pruning.clone());
        stream.spawn_blocking(move || {
            for batch in in_parallel(snapshot.scan(columns, &pruning)?) {
                if sender.blocking_send(Ok(unsign_columns(batch?)?)).is_err() {
                    break;
                }
            }
            Ok(())
        });
        stream.build()
    }
}
