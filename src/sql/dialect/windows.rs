//! Flink's windows: `TUMBLE`, `HOP`, `CUMULATE` and `SESSION`. Each becomes a subquery that adds the window's columns.

use std::convert::Infallible;
use std::ops::{ControlFlow, Range};

use datafusion::sql::sqlparser::ast::{
    Expr, FunctionArguments, GroupByExpr, Ident, Select, SetExpr, Statement, TableFactor, TableWithJoins,
    visit_expressions_mut,
};
use datafusion::sql::sqlparser::tokenizer::TokenWithSpan;

use super::syntax;
use super::tokens::{Tokens, begin_with, fill, find_outside_brackets, in_brackets, split_at_commas, tokenize};
use crate::base::error::{Error, Result};

/// One of Flink's window table functions.
struct WindowKind {
    name: &'static str,
    /// Its intervals, as they may be named. All but an `offset` are needed.
    intervals: &'static [&'static str],
    /// Gives the rows of `$data` with `window_start` and `window_end`.
    template: &'static str,
}

const KINDS: [WindowKind; 4] = [
    WindowKind {
        name: "TUMBLE",
        intervals: &["size", "offset"],
        template: "SELECT *, window_start + $size AS window_end FROM (
            SELECT *, date_bin($size, $timecol, $origin) AS window_start FROM $data WHERE $timecol IS NOT NULL)",
    },
    WindowKind {
        name: "HOP",
        intervals: &["slide", "size", "offset"],
        template: "SELECT *, window_start + $size AS window_end FROM (
            SELECT *, UNNEST(__hop_starts($timecol, $slide, $size, $offset)) AS window_start FROM $data)",
    },
    WindowKind {
        name: "CUMULATE",
        intervals: &["step", "size", "offset"],
        template: "SELECT *, date_bin($size, $timecol, $origin) AS window_start,
            UNNEST(__cumulate_ends($timecol, $step, $size, $offset)) AS window_end FROM $data",
    },
    WindowKind {
        name: "SESSION",
        intervals: &["gap"],
        template: "SELECT *, __session_start($timecol, $gap) OVER ($partition ORDER BY $timecol) AS window_start,
            __session_end($timecol, $gap) OVER ($partition ORDER BY $timecol) AS window_end
            FROM $data WHERE $timecol IS NOT NULL",
    },
];

impl WindowKind {
    fn misuse(&self) -> Error {
        let needed = self.intervals.iter().filter(|name| **name != "offset");
        let intervals: String = needed.map(|name| format!(", <{name} as an INTERVAL>")).collect();
        Error::Usage(format!("write a window as TABLE({}(TABLE <name>, DESCRIPTOR(<column>){intervals}))", self.name))
    }

    /// Each argument by its name. The columns after `PARTITION BY` are part of `data`.
    fn arguments(&self, written: &[TokenWithSpan]) -> Result<Vec<(&'static str, Tokens)>> {
        let names: Vec<_> = ["data", "timecol"].iter().chain(self.intervals).copied().collect();
        let mut arguments = Vec::<(&str, Tokens)>::new();
        for part in split_at_commas(written) {
            let has_name = part.len() > 2 && begin_with(&part[1..], &["=>"]);
            let continues_data = !has_name && !begin_with(part, &["DESCRIPTOR", "("]);
            if let Some(("data", data)) = arguments.last_mut().filter(|_| continues_data) {
                data.extend(fill(", $column", &[("column", part)])?);
                continue;
            }
            let name = match has_name {
                true => names.iter().find(|name| part[0].to_string().trim_matches('`').eq_ignore_ascii_case(name)),
                false => names.get(arguments.len()),
            };
            let name = name.filter(|name| !part.is_empty() && arguments.iter().all(|(known, _)| known != *name));
            arguments.push((name.ok_or_else(|| self.misuse())?, part[if has_name { 2 } else { 0 }..].to_vec()));
        }
        let is_given = |name: &&str| *name == "offset" || arguments.iter().any(|(given, _)| given == name);
        if names.iter().all(is_given) { Ok(arguments) } else { Err(self.misuse()) }
    }

    fn subquery(&self, written: &[TokenWithSpan]) -> Result<Tokens> {
        let arguments = self.arguments(written)?;
        let given = |name: &str| arguments.iter().find(|(own, _)| *own == name).map(|(_, value)| &value[..]);
        let (data, descriptor) = given("data").zip(given("timecol")).ok_or_else(|| self.misuse())?;
        let data = if begin_with(data, &["TABLE"]) { &data[1..] } else { data };
        let (data, partition) = data.split_at(find_outside_brackets(data, &["PARTITION", "BY"]).unwrap_or(data.len()));
        let column = in_brackets(&descriptor[1..]).filter(|_| begin_with(descriptor, &["DESCRIPTOR"]));
        let Some(column) = column.filter(|_| partition.is_empty() || self.name == "SESSION") else {
            return Err(self.misuse());
        };
        let partition = match partition.get(2..).and_then(|columns| in_brackets(columns)) {
            Some(columns) if columns.len() + 4 == partition.len() => fill("PARTITION BY $a", &[("a", columns)])?,
            _ => partition.to_vec(),
        };
        let no_offset = tokenize("INTERVAL '0 seconds'")?;
        let offset = given("offset").unwrap_or(&no_offset);
        let origin = fill("TIMESTAMP '1970-01-01 00:00:00' + $offset", &[("offset", offset)])?;
        let mut values = vec![
            ("data", data),
            ("timecol", column),
            ("partition", &partition),
            ("offset", offset),
            ("origin", &origin),
        ];
        values.extend(arguments.iter().map(|(name, value)| (*name, &value[..])));
        let template =
            format!("(SELECT *, window_end - INTERVAL '1 millisecond' AS window_time FROM ({}))", self.template);
        fill(&template, &values)
    }
}

/// The last call of a window table function, if there is one: where it stands, and what is to stand there.
pub fn last_window(tokens: &[TokenWithSpan]) -> Result<Option<(Range<usize>, Tokens)>> {
    for at in (0..tokens.len()).rev() {
        let Some(kind) = KINDS.iter().find(|kind| begin_with(&tokens[at..], &[kind.name, "("])) else { continue };
        let Some(arguments) = in_brackets(&tokens[at + 1..]) else { continue };
        let end = at + arguments.len() + 3;
        if at >= 2 && begin_with(&tokens[at - 2..], &["TABLE", "("]) && begin_with(&tokens[end..], &[")"]) {
            return Ok(Some((at - 2..end + 1, kind.subquery(arguments)?)));
        }
        if find_outside_brackets(arguments, &["DESCRIPTOR", "("]).is_some() {
            return Ok(Some((at..end, kind.subquery(arguments)?)));
        }
    }
    Ok(None)
}

/// The name and the arguments of a window in `GROUP BY`.
fn group_window(expr: &Expr) -> Option<(String, Vec<String>)> {
    let Expr::Function(function) = expr else { return None };
    let FunctionArguments::List(arguments) = &function.args else { return None };
    let name = function.name.to_string().to_uppercase();
    let is_window = ["TUMBLE", "HOP", "SESSION"].contains(&&*name) && arguments.args.len() > 1;
    is_window.then(|| (name, arguments.args.iter().map(ToString::to_string).collect()))
}

/// Spells `GROUP BY TUMBLE(ts, …)`, with `TUMBLE_START` and its kin, as a query over the window table function.
pub fn respell_group_window(select: &mut Select) -> Result<()> {
    let GroupByExpr::Expressions(groups, _) = &mut select.group_by else { return Ok(()) };
    let Some((kind, arguments)) = groups.iter().find_map(group_window) else { return Ok(()) };
    let alias = match &select.from[..] {
        [TableWithJoins { relation, joins }] if joins.is_empty() => match relation {
            TableFactor::Table { alias: Some(alias), .. } | TableFactor::Derived { alias: Some(alias), .. } => {
                alias.name.to_string()
            }
            TableFactor::Table { name, .. } => name.to_string(),
            _ => "windowed".to_owned(),
        },
        _ => return Err(Error::Usage(format!("GROUP BY {kind}() takes one table; put the join in a subquery"))),
    };
    groups.retain(|group| group_window(group).is_none());
    let keys = groups.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
    let partition = if kind == "SESSION" && !keys.is_empty() { format!("PARTITION BY {keys}") } else { String::new() };
    groups.extend(["window_start", "window_end", "window_time"].map(|name| Expr::Identifier(Ident::new(name))));

    let condition = select.selection.take().map_or_else(|| "true".to_owned(), |condition| condition.to_string());
    let data = format!("(SELECT * FROM {} WHERE {condition}) AS {alias} {partition}", select.from[0]);
    let call = format!("{kind}({data}, DESCRIPTOR({}), {})", arguments[0], arguments[1..].join(", "));
    let mut windowed = syntax::parse_statement(&format!("SELECT 1 FROM TABLE({call}) AS {alias}"))?;
    if let Statement::Query(query) = syntax::body(&mut windowed)?
        && let SetExpr::Select(windowed) = &mut *query.body
    {
        select.from = std::mem::take(&mut windowed.from);
    }
    let columns = [("START", "window_start"), ("END", "window_end"), ("ROWTIME", "window_time")];
    let mut respell = |expr: &mut Expr| {
        if let Expr::Function(function) = expr {
            let name = function.name.to_string().to_uppercase();
            if let Some((_, column)) = columns.iter().find(|(suffix, _)| name == format!("{kind}_{suffix}")) {
                *expr = Expr::Identifier(Ident::new(*column));
            }
        }
        ControlFlow::<Infallible>::Continue(())
    };
    let ControlFlow::Continue(()) = visit_expressions_mut(&mut select.projection, &mut respell);
    let ControlFlow::Continue(()) = visit_expressions_mut(&mut select.having, &mut respell);
    Ok(())
}
