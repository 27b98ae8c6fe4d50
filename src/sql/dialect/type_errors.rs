//! Rewords DataFusion's errors about types and functions, which name no column and list every signature.

use std::ops::ControlFlow;
use std::sync::LazyLock;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, DataFusionError};
use datafusion::logical_expr::{Expr, ExprSchemable};
use datafusion::sql::sqlparser::ast::{self, Visit};
use regex::Regex;

use crate::base::error::Error;
use crate::sql::describe;

/// The function, and the types that it was given if they are told.
static CALL: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"argument types '(\w+)\((.*?)\)'\.|^Function '(\w+)' (?:expects|requires)").expect("it is valid")
});
/// A function that checks its arguments itself, and what it says of them.
static OWN_ADVICE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"Function '(\w+)' user-defined coercion failed with: (?:[\w ]+: )?(.*?)\. No function matches")
        .expect("it is valid")
});
/// The types of two operands, and their operator.
static OPERATION: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^Cannot (?:coerce|infer|get result type for).*? (?:expression|operation) (.+?) ([-+*/%<>=!|]+) (.+?)(?: to valid types|:.*)?$")
        .expect("it is valid")
});

/// The name, and the nearest that DataFusion knows, however far that is.
static UNKNOWN: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^Invalid function '(.*)'\.\sDid you mean '(.*)'").expect("it is valid"));

/// Words of a message, with the keyword of the expressions that it is about.
const OF_KEYWORDS: [(&str, &str); 3] =
    [("in CASE WHEN expression", "CASE"), ("LIKE expression", "LIKE"), ("compatible types to compare", "IN")];
const MOST_SHOWN: usize = 3;

fn reworded(message: &str) -> Option<(String, String)> {
    if let Some((_, [function, advice])) = OWN_ADVICE.captures(message).map(|found| found.extract()) {
        return Some((function.to_owned(), advice.to_owned()));
    }
    if let Some(found) = CALL.captures(message) {
        let function = found.get(1).or(found.get(3))?.as_str();
        let why = match found.get(2) {
            Some(types) => format!("{function}() does not take ({}); cast the arguments", types.as_str()),
            None => message.lines().next()?.split(". No function matches").next()?.to_owned(),
        };
        return Some((function.to_owned(), why));
    }
    if let Some((_, keyword)) = OF_KEYWORDS.iter().find(|(words, _)| message.contains(words)) {
        return Some(((*keyword).to_owned(), message.to_owned()));
    }
    let (_, [left, operator, right]) = OPERATION.captures(message)?.extract();
    Some((operator.to_owned(), format!("{operator} does not take {left} and {right}; cast one of them")))
}

/// Gives an error from planning `sql` the expressions that it may be about.
pub fn in_syntax(error: Error, sql: &impl Visit) -> Error {
    let Error::Usage(message) = &error else { return error };
    if let Some(found) = UNKNOWN.captures(message) {
        return unknown_function(&found[1], [&found[2]]);
    }
    let Some((name, why)) = reworded(message) else { return error };
    let mut suspects = Vec::new();
    _ = ast::visit_expressions(sql, |expr| {
        let is_suspect = match expr {
            ast::Expr::Function(call) => call.name.to_string().eq_ignore_ascii_case(&name),
            ast::Expr::BinaryOp { op, .. } => op.to_string().replace("<>", "!=") == name,
            ast::Expr::Case { .. } => name == "CASE",
            ast::Expr::Like { .. } | ast::Expr::ILike { .. } => name == "LIKE",
            ast::Expr::InList { .. } => name == "IN",
            _ => false,
        };
        suspects.extend(is_suspect.then(|| format!("`{expr}`")));
        ControlFlow::<()>::Continue(())
    });
    suspects.dedup();
    Error::Usage(match suspects.len() {
        1..=MOST_SHOWN => format!("in {}: {why}", suspects.join(" or ")),
        _ => why,
    })
}

/// Gives an error from adding casts to `expr` its innermost part that has no type.
pub fn in_expression(error: DataFusionError, expr: &Expr, schema: &DFSchema) -> DataFusionError {
    let Some((_, why)) = reworded(&describe(&error)) else { return error };
    let mut innermost = expr;
    _ = expr.apply(|part| match part.get_type(schema) {
        Ok(_) => Ok(if std::ptr::eq(part, expr) { TreeNodeRecursion::Continue } else { TreeNodeRecursion::Jump }),
        Err(_) => {
            innermost = part;
            Ok(TreeNodeRecursion::Continue)
        }
    });
    DataFusionError::Plan(format!("in `{}`: {why}", innermost.human_display()))
}

/// It suggests one of the `known` functions only if `name` looks like a slip of the hand for that.
pub fn unknown_function<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Error {
    let nearest = known.into_iter().map(|known| (strsim::osa_distance(known, name), known)).min();
    let advice = match nearest.filter(|(distance, _)| *distance <= name.len() / 4) {
        Some((_, nearest)) => format!("did you mean {nearest}()?"),
        None => "`SELECT * FROM functions()` lists them in `lakerace sql`".to_owned(),
    };
    Error::Usage(format!("there is no function {name}(); {advice}"))
}
