//! Other engines' functions that are only another way to write something. Each names an argument once.

use arrow::array::timezone::Tz;
use datafusion::sql::sqlparser::ast::helpers::attached_token::AttachedToken;
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, CaseWhen, CastKind, CeilFloorKind, DataType, DateTimeField, Expr, Function, FunctionArg,
    FunctionArgExpr, FunctionArgumentList, FunctionArguments, Ident, ObjectName, TimezoneInfo, Value,
};

/// Those that no session has, as they are gone before a query is planned.
pub const SPELLED_FUNCTIONS: [&str; 7] =
    ["if", "locate", "mod", "sha2", "split_index", "to_timestamp_ltz", "unix_timestamp"];

/// Rewrites an expression whose operands have been rewritten.
pub fn respell(expr: &mut Expr) {
    match expr {
        Expr::Function(function) => {
            if let Some(other) = other_spelling(function) {
                *expr = other;
            }
        }
        Expr::BinaryOp { op: BinaryOperator::Arrow | BinaryOperator::LongArrow, .. } => {
            if let Expr::BinaryOp { left, op, right } = take(expr) {
                *expr = arrow_before_concatenation(*left, op, *right);
            }
        }
        Expr::Floor { expr: time, field: CeilFloorKind::DateTimeField(unit) } if *unit != DateTimeField::NoDateTime => {
            *expr = call("date_trunc", [text(&unit.to_string()), take(time)]);
        }
        _ => {}
    }
}

/// As it is parsed, `a ->> 'x' || b` would look for the key `'x' || b`.
fn arrow_before_concatenation(json: Expr, arrow: BinaryOperator, key: Expr) -> Expr {
    match (json, key) {
        (json, Expr::BinaryOp { left, op: op @ BinaryOperator::StringConcat, right }) => {
            Expr::BinaryOp { left: arrow_before_concatenation(json, arrow, *left).into(), op, right }
        }
        (Expr::BinaryOp { left, op: op @ BinaryOperator::StringConcat, right }, key) => {
            Expr::BinaryOp { left, op, right: arrow_before_concatenation(*right, arrow, key).into() }
        }
        (json, key) => Expr::BinaryOp { left: json.into(), op: arrow, right: key.into() },
    }
}

fn take(expr: &mut Expr) -> Expr {
    std::mem::replace(expr, Expr::value(Value::Null))
}

fn text(text: &str) -> Expr {
    Expr::value(Value::SingleQuotedString(text.into()))
}

fn operation(left: Expr, op: BinaryOperator, right: Expr) -> Expr {
    Expr::BinaryOp { left: left.into(), op, right: right.into() }
}

fn call<const N: usize>(name: &str, arguments: [Expr; N]) -> Expr {
    let args = arguments.map(|argument| FunctionArg::Unnamed(FunctionArgExpr::Expr(argument))).into();
    Expr::Function(Function {
        name: ObjectName::from(vec![Ident::new(name)]),
        uses_odbc_syntax: false,
        parameters: FunctionArguments::None,
        args: FunctionArguments::List(FunctionArgumentList { duplicate_treatment: None, args, clauses: Vec::new() }),
        within_group: Vec::new(),
        filter: None,
        null_treatment: None,
        over: None,
    })
}

/// `None` unless it is a plain call of a scalar function.
fn arguments_of(function: &mut Function) -> Option<Vec<&mut Expr>> {
    let FunctionArguments::List(FunctionArgumentList { duplicate_treatment: None, args, clauses }) = &mut function.args
    else {
        return None;
    };
    if !clauses.is_empty() || function.over.is_some() || function.filter.is_some() {
        return None;
    }
    let arguments = args.iter_mut().map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(expr),
        _ => None,
    });
    arguments.collect()
}

fn other_spelling(function: &mut Function) -> Option<Expr> {
    let name = function.name.to_string().to_lowercase();
    Some(match (&*name, &mut arguments_of(function)?[..]) {
        ("if", [condition, then, otherwise]) => Expr::Case {
            case_token: AttachedToken::empty(),
            end_token: AttachedToken::empty(),
            operand: None,
            conditions: vec![CaseWhen { condition: take(condition), result: take(then) }],
            else_result: Some(take(otherwise).into()),
        },
        ("locate", [part, whole]) => call("strpos", [take(whole), take(part)]),
        ("mod", [dividend, divisor]) => operation(take(dividend), BinaryOperator::Modulo, take(divisor)),
        ("split_index", [whole, delimiter, index]) => {
            let number = |digits: &str| Expr::value(Value::Number(digits.into(), false));
            // A negative place would count from the end.
            let place = call("greatest", [operation(take(index), BinaryOperator::Plus, number("1")), number("0")]);
            call("array_element", [call("string_to_array", [take(whole), take(delimiter)]), place])
        }
        ("to_timestamp_ltz", [count, Expr::Value(digits)]) => {
            let function = match &*digits.to_string() {
                "0" => "to_timestamp_seconds",
                "3" => "to_timestamp_millis",
                _ => return None,
            };
            let data_type = DataType::Timestamp(Some(3), TimezoneInfo::Tz);
            Expr::Cast { kind: CastKind::Cast, expr: call(function, [take(count)]).into(), data_type, format: None }
        }
        ("unix_timestamp", [time]) => call("to_unixtime", [take(time)]),
        ("sha2", [value, Expr::Value(bits)]) => {
            let digest = match &*bits.to_string() {
                "0" => "sha256".to_owned(),
                bits @ ("224" | "256" | "384" | "512") => format!("sha{bits}"),
                _ => return None,
            };
            call("encode", [call(&digest, [take(value)]), text("hex")])
        }
        // DataFusion's own second argument is a time zone.
        ("from_unixtime", [seconds, Expr::Value(pattern)]) => {
            let pattern = pattern.value.clone().into_string().filter(|text| text.parse::<Tz>().is_err())?;
            call("date_format", [call("to_timestamp", [take(seconds)]), text(&pattern)])
        }
        ("timestampdiff" | "timestampadd", [Expr::Identifier(unit), first, second]) => {
            call(&name, [text(&unit.value), take(first), take(second)])
        }
        _ => return None,
    })
}
