//! From a stage's SQL to a graph of the few operators that can be kept current.
//!
//! DataFusion parses the query, gives it types, and turns its subqueries into joins. Whatever has no operator is
//! refused here by its name, so nothing is refused while rows flow.

mod aggregate;
mod event_time;
mod gone;
mod graph;
mod join;
mod lower;
mod numbering;
mod operands;
mod program;
mod refresh;
mod refusals;
mod source_names;
mod window;

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema, SchemaRef};
use datafusion::common::TableReference;
use datafusion::datasource::empty::EmptyTable;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::Analyzer;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion::sql::parser::Statement;
use serde::{Deserialize, Serialize};

pub(super) use self::event_time::TimeColumn;
pub use self::event_time::{DAY, InputTime, Micros};
pub(super) use self::graph::{Accumulate, Aggregate, AggregateKind, Grouped, Join, PlanOperator, Top, Window};
use self::lower::Lowering;
pub(super) use self::program::Recipe;
pub use self::program::{Program, ResultTime};
use super::dialect::tokens::quoted;
use super::dialect::{self, DECIMAL_LITERALS, with_deep_stack};
use super::expression::{FOLDS_NAMES, settings};
use super::planning_error;
use crate::base::error::{Error, Result};
use crate::format::types::Type;
use crate::hudi::progress::Expired;
use crate::hudi::schema::is_avro_name;

/// A table that a query reads.
#[derive(Clone, Serialize, Deserialize)]
pub struct QueryInput {
    #[serde(with = "crate::base::encoding::schema")]
    pub columns: SchemaRef,
    /// Those that the table had, and that its source no longer fills.
    #[serde(with = "crate::base::encoding::fields")]
    pub gone: Fields,
    /// By the name of a column that is gone, the DDL that took it away.
    pub statements: BTreeMap<String, String>,
    /// Columns whose values no two rows share, if any are known. A table of at most one row needs none.
    pub key: Option<Vec<String>>,
    /// No row of it is updated or deleted.
    pub is_append_only: bool,
    /// Set with `event_time`, or if it expires and stages keep what they made of it.
    pub time: Option<InputTime>,
}

/// A query whose tables are not known yet.
pub struct Query {
    sql: String,
    /// As the query spells them, with `_` for each dot.
    pub tables: Vec<String>,
    /// Those of them that are written with dots, each with that spelling.
    pub dotted: BTreeMap<String, String>,
    /// It is computed whole, again and again, so it need not be one that a view can keep current.
    is_refreshed: bool,
}

impl Query {
    /// Checks the syntax of a SELECT, and finds the tables that it names.
    pub fn parse(sql: &str, is_refreshed: bool) -> Result<Self> {
        with_deep_stack(|| Self::find_tables(sql, is_refreshed))
    }

    fn find_tables(sql: &str, is_refreshed: bool) -> Result<Self> {
        let session = SessionContext::new_with_config(SessionConfig::new().set_bool(FOLDS_NAMES, false));
        let (statement, dotted) = source_names::parse(sql)?;
        refusals::check_syntax(&statement, is_refreshed)?;
        let references = session.state().resolve_table_references(&statement).map_err(planning_error)?;
        let tables = references.iter().map(|reference| reference.table().to_owned()).collect();
        Ok(Self { sql: sql.to_owned(), tables, dotted, is_refreshed })
    }

    /// As it is planned.
    pub(super) fn statement(&self) -> Result<Statement> {
        Ok(source_names::parse(&self.sql)?.0)
    }

    /// The query that gives, of its rows with one `key`, that with the greatest `ordering`.
    pub fn latest_rows(&self, key: &[String], ordering: &str) -> Result<Self> {
        let key = key.iter().map(|name| quoted(name)).collect::<Vec<_>>().join(", ");
        let (rows, ordering) = (self.sql.trim_end().trim_end_matches(';'), quoted(ordering));
        let sql = format!("SELECT DISTINCT ON ({key}) * FROM (\n{rows}\n) ORDER BY {key}, {ordering} DESC NULLS LAST");
        Self::parse(&sql, self.is_refreshed)
    }

    /// Refuses the functions that it cannot have, whatever the columns of its tables are.
    pub fn check_functions(&self) -> Result<()> {
        with_deep_stack(|| refusals::check_functions(self.statement()?, self.is_refreshed))
    }

    /// `inputs` are in the order of [`Self::tables`].
    /// The error is [`Error::Refused`] if it names a column that is gone.
    pub fn plan(&self, inputs: &[QueryInput]) -> Result<Program> {
        with_deep_stack(|| self.plan_without_gone(inputs))
    }

    /// Gives a column the type that the table has for it, if release 0.1.0 gave it that type for this query.
    pub fn keep_stored_types(&self, inputs: &[QueryInput], program: &mut Program, stored: &Fields) {
        let mut columns = program.columns.to_vec();
        let former = std::cell::LazyCell::new(|| with_deep_stack(|| self.former_columns(inputs)).unwrap_or_default());
        for column in &mut columns {
            let Some((_, stored)) = stored.find(column.name()) else { continue };
            let is_former = || former.find(column.name()).is_some_and(|(_, own)| own.data_type() == stored.data_type());
            // These decimals were made of floats, many of which they cannot hold.
            let was_lossy = matches!(
                (stored.data_type(), column.data_type()),
                (DataType::Decimal128(_, 15..), DataType::Float64) | (DataType::Decimal128(..), DataType::Float32)
            );
            if stored.data_type() != column.data_type() && !was_lossy && is_former() {
                Arc::make_mut(column).set_data_type(stored.data_type().clone());
            }
        }
        program.columns = columns.into();
    }

    /// The result's columns in DataFusion's own dialect.
    fn former_columns(&self, inputs: &[QueryInput]) -> Option<Fields> {
        let fields = inputs.iter().flat_map(|input| input.columns.fields());
        let session = SessionContext::new_with_config(settings(fields).set_bool(DECIMAL_LITERALS, true));
        self.register(&session, inputs).ok()?;
        let state = session.state();
        let written = futures::executor::block_on(state.statement_to_plan(self.statement().ok()?));
        let plan = Analyzer::new().execute_and_check(written.ok()?, state.config_options(), |_, _| {}).ok()?;
        plan.schema().fields().iter().map(|field| column(field).ok()).collect()
    }

    /// Returns the input that each name stands for.
    fn register(&self, session: &SessionContext, inputs: &[QueryInput]) -> Result<Vec<(String, usize)>> {
        let mut names = Vec::new();
        for (name, input) in self.tables.iter().zip(inputs) {
            // A name is folded only if it is not in quotes.
            for spelling in [name.clone(), name.to_ascii_lowercase()] {
                if names.iter().all(|(known, _)| *known != spelling)
                    && (spelling == *name || !self.tables.contains(&spelling))
                {
                    let table = Arc::new(EmptyTable::new(input.marked_columns()));
                    session.register_table(TableReference::bare(&*spelling), table).map_err(planning_error)?;
                    names.push((spelling, self.tables.iter().take_while(|other| *other != name).count()));
                }
            }
        }
        Ok(names)
    }

    fn plan_over(&self, inputs: &[QueryInput]) -> Result<Program> {
        let fields = || inputs.iter().flat_map(|input| input.columns.fields());
        let session = dialect::session(
            settings(fields()).set_bool("datafusion.optimizer.enable_physical_uncorrelated_scalar_subquery", false),
        );
        let names = self.register(&session, inputs)?;
        let (state, statement) = (session.state(), self.statement()?);
        let types: String = fields().map(|field| format!("{} {},", field.name(), field.data_type())).collect();
        let checksum = crc32fast::hash(format!("{statement};{types}").as_bytes());
        let written = futures::executor::block_on(dialect::plan_statement(&state, statement))?;
        let recipe = Recipe::new(self, inputs);
        let keep_current = |written: LogicalPlan| {
            let numbered = dialect::with_single_rows(written).and_then(numbering::with_row_numbers);
            let coerced = numbered.and_then(dialect::coerce_plan).map_err(planning_error)?;
            let plan = state.optimize(&coerced).map_err(planning_error)?;
            let mut lowering = Lowering::new(&plan, names, inputs)?;
            let result = lowering.lower(&plan, &[])?;
            Ok(Program::new(
                columns_of(&plan)?,
                (result.keys, lowering.time_columns(&plan)),
                lowering,
                checksum,
                recipe.clone(),
            ))
        };
        if self.is_refreshed {
            return refresh::program(written.clone(), keep_current(written).ok(), checksum, recipe);
        }
        refusals::check_plan(&written)?;
        keep_current(written)
    }
}

impl QueryInput {
    /// As a table that has recorded this expiry.
    pub fn after(self, expired: Option<Expired>) -> Self {
        Self { time: expired.map(|expired| InputTime::of_expiry(expired.day, expired.time)), ..self }
    }

    /// Its columns, of which the one of `event_time` says so.
    pub fn marked_columns(&self) -> SchemaRef {
        let event_time = self.time.as_ref().filter(|time| time.lateness.is_some()).map(|time| &time.column);
        let marked = |field: &FieldRef| match Some(field.name()) == event_time {
            true => Arc::new(dialect::as_event_time(field)),
            false => field.clone(),
        };
        Arc::new(Schema::new(self.columns.fields().iter().map(marked).collect::<Fields>()))
    }
}

/// The columns of a result, in the types that a table has.
fn columns_of(plan: &LogicalPlan) -> Result<Fields> {
    plan.schema().fields().iter().map(|field| column(field)).collect()
}

fn column(field: &Field) -> Result<Field> {
    let name = field.name();
    if !is_avro_name(name) {
        return Err(Error::Usage(format!(
            "the column `{name}` needs a name of ASCII letters, digits and `_`; give it one with AS"
        )));
    }
    let ty = match field.data_type() {
        // What ROW_NUMBER() and the sizes of arrays have.
        DataType::UInt64 => Type::Bigint,
        other => Type::holding(other).map_err(|why| Error::Usage(format!("the column `{name}`: {why}; CAST it")))?,
    };
    Ok(dialect::keep_mark(ty.field(name), field))
}
