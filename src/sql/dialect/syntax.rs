//! Parses SQL, and refuses text that is too large before anything is planned for it.
//!
//! Everything here recurses over the syntax tree, so it must run within [`super::with_deep_stack`].

use std::collections::HashMap;
use std::convert::Infallible;
use std::ops::ControlFlow;

use datafusion::error::DataFusionError;
use datafusion::sql::parser::{DFParser, DFParserBuilder, Statement};
use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, CastKind, ExactNumberInfo, Expr, ExprWithAlias, Query, Select, TableFactor, Value, Visit,
    VisitMut, Visitor, VisitorMut,
};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::Token;

use super::tokens::{Tokens, tokenize};
use super::{as_of, spellings, using, windows};
use crate::base::error::{Error, Result};
use crate::sql::planning_error;

const MAX_BYTES: usize = 512 << 10;
/// Of values and operators, with each CTE counted wherever it is used.
const MAX_TERMS: usize = 100_000;
/// Of SELECTs and tables, counted likewise.
const MAX_RELATIONS: usize = 2000;
/// Of operators that take each other's results. A chain of AND or OR is balanced first.
const MAX_DEPTH: usize = 1000;
/// Of brackets, calls and subqueries within each other.
const MAX_NESTING: usize = 50;
/// Of window table functions, `ASOF JOIN` and `FOR SYSTEM_TIME AS OF`.
const MAX_TIME_OPERATORS: usize = 100;
/// A shorter chain of AND or OR is left as it is. No balanced one is this deep.
const LONG_CHAIN: usize = 32;
const MAX_DECIMAL_DIGITS: usize = 38;

/// One statement, within the limits.
pub fn parse_statement(sql: &str) -> Result<Statement> {
    let mut statements = parser(sql)?.parse_statements().map_err(syntax_error)?;
    let (Some(mut statement), None) = (statements.pop_front(), statements.pop_front()) else {
        return Err(Error::Usage("give a single SQL statement".into()));
    };
    balance_and_measure(body(&mut statement)?)?;
    Ok(statement)
}

/// One expression, within the limits.
pub fn parse_expr(sql: &str) -> Result<ExprWithAlias> {
    let mut parsed = parser(sql)?.parse_into_expr().map_err(syntax_error)?;
    balance_and_measure(&mut parsed.expr)?;
    Ok(parsed)
}

/// The statement without any EXPLAIN before it. Those that DataFusion adds to SQL all write, and are refused.
pub fn body(statement: &mut Statement) -> Result<&mut ast::Statement> {
    match statement {
        Statement::Statement(body) => Ok(body),
        Statement::Explain(explain) => body(&mut explain.statement),
        _ => Err(Error::Usage("statements that write are not supported".into())),
    }
}

/// Spells what the dialect means in a way that DataFusion plans rightly.
pub fn adapt(tree: &mut impl VisitMut) -> Result<()> {
    tree.visit(&mut Adapter::default()).break_value().map_or(Ok(()), Err)
}

fn parser(sql: &str) -> Result<DFParser<'_>> {
    if sql.len() > MAX_BYTES {
        return Err(too_large(format!("is longer than {} KiB", MAX_BYTES >> 10)));
    }
    let (mut tokens, mut respelled) = (tokenize(sql)?, 0);
    check_tokens(&tokens)?;
    for last in [windows::last_window, as_of::last_join] {
        while let Some((place, other_spelling)) = last(&tokens)? {
            tokens.splice(place, other_spelling);
            respelled += 1;
            if respelled > MAX_TIME_OPERATORS {
                return Err(too_large(format!("has more than {MAX_TIME_OPERATORS} windows and joins as of a time")));
            }
            check_tokens(&tokens)?;
        }
    }
    let builder = if respelled > 0 { DFParserBuilder::new(tokens) } else { DFParserBuilder::new(sql) };
    builder.with_recursion_limit(MAX_NESTING + 1).build().map_err(syntax_error)
}

fn check_tokens(tokens: &Tokens) -> Result<()> {
    if tokens.len() > MAX_TERMS {
        return Err(too_many_terms());
    }
    // Parsed, each takes kilobytes.
    let begins_query = |token: &Token| matches!(token, Token::Word(word) if [Keyword::SELECT, Keyword::VALUES].contains(&word.keyword));
    if tokens.iter().filter(|token| begins_query(&token.token)).count() > MAX_RELATIONS {
        return Err(too_many_relations());
    }
    // The parser does not count these two ways to nest.
    let nests = |pair: (&Token, &Token)| match pair {
        (Token::RBracket, Token::LBracket) => true,
        (Token::Word(word), _) => word.keyword == Keyword::EXPLAIN,
        _ => false,
    };
    if tokens.windows(2).filter(|pair| nests((&pair[0].token, &pair[1].token))).count() > MAX_DEPTH {
        return Err(too_deep());
    }
    Ok(())
}

fn syntax_error(error: DataFusionError) -> Error {
    match error.find_root() {
        DataFusionError::SQL(cause, _) if **cause == ParserError::RecursionLimitExceeded => Error::Usage(format!(
            "the SQL has brackets, calls or subqueries about {MAX_NESTING} deep, which is the limit; \
             a chain of AND or OR needs no brackets"
        )),
        _ => planning_error(error),
    }
}

fn too_large(what: String) -> Error {
    Error::Usage(format!("the SQL {what}, which is the limit; put values into a table, or a part into a stage"))
}

fn too_many_terms() -> Error {
    too_large(format!("has more than {MAX_TERMS} terms, with each CTE counted wherever it is used"))
}

fn too_many_relations() -> Error {
    too_large(format!("has more than {MAX_RELATIONS} SELECTs and tables, with each CTE counted wherever it is used"))
}

fn too_deep() -> Error {
    too_large(format!("has an expression more than {MAX_DEPTH} operators deep"))
}

fn balance_and_measure<T: Visit + VisitMut>(tree: &mut T) -> Result<()> {
    let ControlFlow::Continue(()) = VisitMut::visit(tree, &mut Balancer);
    match Visit::visit(tree, &mut Measure::default()) {
        ControlFlow::Break(error) => Err(error),
        ControlFlow::Continue(()) => Ok(()),
    }
}

/// Turns a long chain of AND or OR into a balanced tree of the same terms, in the same order.
struct Balancer;

impl VisitorMut for Balancer {
    type Break = Infallible;

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Infallible> {
        let Expr::BinaryOp { op: op @ (BinaryOperator::And | BinaryOperator::Or), .. } = &*expr else {
            return ControlFlow::Continue(());
        };
        let op = op.clone();
        let chain = std::iter::successors(Some(&*expr), |link| match link {
            Expr::BinaryOp { left, op: own, .. } if *own == op => Some(&**left),
            _ => None,
        });
        if chain.count() > LONG_CHAIN {
            let chain = std::mem::replace(expr, Expr::value(Value::Null));
            *expr = balanced(terms(chain, &op), &op);
        }
        ControlFlow::Continue(())
    }
}

fn terms(mut chain: Expr, operator: &BinaryOperator) -> Vec<Expr> {
    let mut terms = Vec::new();
    loop {
        match chain {
            Expr::BinaryOp { left, op, right } if op == *operator => {
                terms.push(*right);
                chain = *left;
            }
            first => {
                terms.push(first);
                terms.reverse();
                return terms;
            }
        }
    }
}

fn balanced(mut terms: Vec<Expr>, op: &BinaryOperator) -> Expr {
    if terms.len() == 1 {
        return terms.swap_remove(0);
    }
    let second_half = terms.split_off(terms.len() / 2);
    Expr::BinaryOp { left: balanced(terms, op).into(), op: op.clone(), right: balanced(second_half, op).into() }
}

#[derive(Clone, Copy, Default)]
struct Size {
    terms: usize,
    relations: usize,
}

/// Measures a query as DataFusion plans it, which copies a CTE to each place that names it.
#[derive(Default)]
struct Measure {
    depth: usize,
    /// Of the CTE that is being visited, or else of the whole query.
    size: Size,
    /// The same for those that enclose it.
    enclosing: Vec<Size>,
    /// The name of each query that defines a CTE.
    definitions: HashMap<*const Query, String>,
    ctes: HashMap<String, Size>,
}

impl Measure {
    fn add(&mut self, more: Size) -> ControlFlow<Error> {
        self.size.terms += more.terms;
        self.size.relations += more.relations;
        if self.size.relations > MAX_RELATIONS {
            return ControlFlow::Break(too_many_relations());
        }
        if self.size.terms > MAX_TERMS {
            return ControlFlow::Break(too_many_terms());
        }
        ControlFlow::Continue(())
    }
}

impl Visitor for Measure {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<Error> {
        for cte in query.with.iter().flat_map(|with| &with.cte_tables) {
            self.definitions.insert(&raw const *cte.query, cte.alias.name.value.to_lowercase());
        }
        if self.definitions.contains_key(&&raw const *query) {
            self.enclosing.push(std::mem::take(&mut self.size));
        }
        self.add(Size { terms: 0, relations: query.pipe_operators.len() })
    }

    fn post_visit_query(&mut self, query: &Query) -> ControlFlow<Error> {
        if let Some(name) = self.definitions.remove(&&raw const *query) {
            // Of two CTEs with one name, either may be meant.
            let known = self.ctes.entry(name).or_default();
            known.terms = known.terms.max(self.size.terms);
            known.relations = known.relations.max(self.size.relations);
            self.size = self.enclosing.pop().unwrap_or_default();
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, _: &Select) -> ControlFlow<Error> {
        self.add(Size { terms: 0, relations: 1 })
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<Error> {
        let name = match factor {
            TableFactor::Table { name, .. } => name.0.last().and_then(|part| part.as_ident()),
            _ => None,
        };
        let cte = name.and_then(|name| self.ctes.get(&name.value.to_lowercase()));
        self.add(cte.copied().unwrap_or(Size { terms: 0, relations: 1 }))
    }

    fn pre_visit_expr(&mut self, _: &Expr) -> ControlFlow<Error> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return ControlFlow::Break(too_deep());
        }
        self.add(Size { terms: 1, relations: 0 })
    }

    fn post_visit_expr(&mut self, _: &Expr) -> ControlFlow<Error> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }
}

#[derive(Default)]
struct Adapter {
    /// How many expressions enclose what is being visited. A SELECT within any is a subquery.
    depth: usize,
}

impl VisitorMut for Adapter {
    type Break = Error;

    /// The scan of a materialized CTE would keep the types that its columns had before coercion.
    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        for cte in query.with.iter_mut().flat_map(|with| &mut with.cte_tables) {
            cte.materialized = None;
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        windows::respell_group_window(select).map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }

    fn post_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        if self.depth > 0 {
            using::mark_names(select);
        }
        select.from.iter_mut().for_each(using::nest);
        using::nest_condition(select);
        ControlFlow::Continue(())
    }

    fn post_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Error> {
        if let TableFactor::NestedJoin { table_with_joins, .. } = factor {
            using::nest(table_with_joins);
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, _: &mut Expr) -> ControlFlow<Error> {
        self.depth += 1;
        ControlFlow::Continue(())
    }

    /// A number with an exponent is a double, and so is one with more digits than a decimal has.
    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        self.depth -= 1;
        spellings::respell(expr);
        if let Expr::Value(value) = expr
            && let Value::Number(text, _) = &value.value
            && (text.contains(['e', 'E']) || digits(text) > MAX_DECIMAL_DIGITS)
        {
            *expr = Expr::Cast {
                kind: CastKind::Cast,
                expr: Expr::value(Value::SingleQuotedString(text.replace('_', ""))).into(),
                data_type: ast::DataType::Double(ExactNumberInfo::None),
                format: None,
            };
        }
        ControlFlow::Continue(())
    }
}

fn digits(number: &str) -> usize {
    number.trim_start_matches('0').bytes().filter(u8::is_ascii_digit).count()
}
