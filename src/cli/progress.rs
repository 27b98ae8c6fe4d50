//! The panel that shows a running job's tables in a terminal.

use std::time::Duration;

use console::{Alignment, Term, measure_text_width, pad_str, style, truncate_str};

use super::logging::show_panel;
use crate::base::signal::Flag;
use crate::monitor::Monitor;
use crate::monitor::report::{JobReport, TableReport};
use crate::status::LoadProgress;

const PERIOD: Duration = Duration::from_millis(250);
const BAR_WIDTH: usize = 12;
/// What the columns after the name take, with a bar.
const FIGURES_WIDTH: usize = 62;

/// Whether stderr is a terminal that can redraw the panel.
pub fn is_possible() -> bool {
    Term::stderr().is_term() && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

/// Shows the panel for as long as `work` takes.
pub fn beside<T>(monitor: &Monitor, work: impl FnOnce() -> T) -> T {
    struct Raised(Flag);

    impl Drop for Raised {
        fn drop(&mut self) {
            self.0.raise();
        }
    }
    let is_over = Flag::default();
    std::thread::scope(|scope| {
        let _when_work_ends = Raised(is_over.clone());
        scope.spawn(|| {
            while {
                let (rows, columns) = Term::stderr().size();
                show_panel(panel(&monitor.report(), rows.into(), columns.into()));
                !is_over.is_raised_within(PERIOD)
            } {}
            show_panel(Vec::new());
        });
        work()
    })
}

fn panel(report: &JobReport, rows: usize, columns: usize) -> Vec<String> {
    let mut tables: Vec<_> = report.tables().collect();
    let (all, room) = (tables.len(), (rows * 2 / 3).saturating_sub(2).max(1));
    if all > room {
        let urgency = |table: &TableReport| (table.error.is_some(), table.load.is_some(), table.rows_in.rate as u64);
        tables.sort_by_key(|table| std::cmp::Reverse(urgency(table)));
        tables.truncate(room);
    }
    let longest = tables.iter().map(|table| measure_text_width(&table.name)).max().unwrap_or(0);
    let name_width = longest.min(columns.saturating_sub(FIGURES_WIDTH).max(16)).max(5);
    let line = |name: &str, [rate, written, lag, commit]: [&str; 4], state: &str| {
        let name = pad_str(name, name_width, Alignment::Left, Some("…"));
        format!("{name} {rate:>7} {written:>7} {lag:>7} {commit:>11}  {state}")
    };
    let heading = line("table", ["rows/s", "written", "lag", "last commit"], "");
    let mut lines = vec![style(heading).for_stderr().dim().to_string()];
    for table in &tables {
        let state = match table.load {
            Some(load) => bar(load),
            None if table.state == "stopped" => style(table.state).for_stderr().red().to_string(),
            None => table.state.to_owned(),
        };
        let lag = table.lag_seconds.map_or("-".into(), span);
        let commit = table.commit_age_seconds.map_or("-".into(), |age| span(age) + " ago");
        let (rate, written) = (count(table.rows_in.rate), count(table.written.total() as f64));
        lines.push(line(&table.name, [&rate, &written, &lag, &commit], &state));
    }
    let held: usize = report.memory.iter().map(|(_, bytes)| bytes).sum();
    let more = if all > tables.len() { format!("{} more tables, ", all - tables.len()) } else { String::new() };
    let rate = count(report.source_rate());
    let (budget, time) = (report.memory_budget >> 20, span(report.uptime_seconds));
    let footer = format!("{more}{rate} rows/s in all, {} of {budget} MiB, for {time}", held >> 20);
    lines.push(style(footer).for_stderr().dim().to_string());
    lines.iter().map(|line| truncate_str(line, columns.saturating_sub(1), "").into_owned()).collect()
}

fn bar(LoadProgress { fraction, seconds_left }: LoadProgress) -> String {
    let filled = ((fraction * BAR_WIDTH as f64) as usize).min(BAR_WIDTH);
    let left = seconds_left.map_or_else(String::new, |seconds| format!(" {} left", span(seconds.ceil())));
    format!("{}{} {:>2}%{left}", "█".repeat(filled), "░".repeat(BAR_WIDTH - filled), (fraction * 100.0) as u8)
}

fn count(number: f64) -> String {
    match [(1e9, "G"), (1e6, "M"), (1e3, "k")].into_iter().find(|(size, _)| number >= *size) {
        Some((size, unit)) => format!("{:.1}{unit}", number / size),
        None => format!("{:.0}", number.abs()),
    }
}

fn span(seconds: f64) -> String {
    let units = [(86_400.0, "d"), (3600.0, "h"), (60.0, "m")];
    let (size, unit) = units.into_iter().find(|(size, _)| seconds >= 2.0 * size).unwrap_or((1.0, "s"));
    format!("{:.0}{unit}", seconds / size)
}
