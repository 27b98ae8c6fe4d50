//! Reads a source again to find its rejected records, the tables that lack each, and the later changes of their rows.

use std::cmp::Ordering;
use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::{Array, AsArray};
use arrow::row::{OwnedRow, RowConverter, Rows, SortField};

use super::ReplayPlan;
use crate::base::change::Op;
use crate::base::error::{Error, Result};
use crate::base::signal::Flag;
use crate::format::Decoded;
use crate::hudi::position::Position;
use crate::hudi::progress::Progress;
use crate::hudi::scan::{Pruning, Snapshot};
use crate::hudi::schema::RECORD_KEY;
use crate::hudi::table::Table;
use crate::pipeline::{InputPlan, SourcePlan, TablePlan};
use crate::runtime::decode::Redaction;
use crate::runtime::scan_source::scan_source;
use crate::source::{Parts, PassedDdl, Place, Rewind, Rewound, Source};
use crate::write::{Operation, Unkeyed};

/// A row of a rejected record that can be read now.
struct Candidate {
    place: Place,
    is_old_image: bool,
    ordering: Option<OwnedRow>,
    is_superseded: bool,
}

/// One input of a table, with its candidates by the columns that identify a row.
struct Target<'a> {
    table: &'a TablePlan,
    input: &'a InputPlan,
    identity: RowFormat,
    ordering: RowFormat,
    candidates: HashMap<Box<[u8]>, Vec<Candidate>>,
}

/// Spells some columns of each row as bytes that compare as the values do.
struct RowFormat {
    names: Vec<String>,
    converter: RowConverter,
}

impl RowFormat {
    fn new(table: &TablePlan, mut names: Vec<String>) -> Result<Self> {
        names.retain(|name| table.spec.columns.find(name).is_some());
        let fields = names.iter().filter_map(|name| table.spec.columns.find(name));
        let fields = fields.map(|(_, field)| SortField::new(field.data_type().clone())).collect();
        Ok(Self { converter: RowConverter::new(fields)?, names })
    }

    /// `None` if it has no columns.
    fn rows(&self, unkeyed: &Unkeyed) -> Result<Option<Rows>> {
        let columns: Vec<_> = self.names.iter().map(|name| unkeyed.changes.rows[name.as_str()].clone()).collect();
        Ok((!columns.is_empty()).then(|| self.converter.convert_columns(&columns)).transpose()?)
    }
}

impl<'a> Target<'a> {
    fn new(table: &'a TablePlan, input: &'a InputPlan) -> Result<Self> {
        let spec = &table.spec;
        let own = spec.inputs.iter().find(|own| own.name == input.name).and_then(|own| own.ordering.as_ref());
        let ordering = spec.layout.ordering.first().or(own).into_iter().cloned().collect();
        let identity = if spec.operation == Operation::Upsert { spec.identifying() } else { Vec::new() };
        let (identity, ordering) = (RowFormat::new(table, identity)?, RowFormat::new(table, ordering)?);
        Ok(Self { table, input, identity, ordering, candidates: HashMap::new() })
    }

    fn is_keyed(&self) -> bool {
        !self.identity.names.is_empty()
    }

    fn transform(&self, part: &Decoded) -> Result<Unkeyed> {
        self.input.transform.apply(part, &self.table.in_deletes(), &[])
    }

    fn has_ordering(&self, unkeyed: &Unkeyed, row: usize) -> bool {
        unkeyed.changes.ops[row] == Op::Upsert
            && self.ordering.names.iter().all(|name| unkeyed.changes.rows[name.as_str()].is_valid(row))
    }

    fn add_candidates(&mut self, part: &Decoded, rows: &[(usize, Place)]) -> Result<()> {
        let unkeyed = self.transform(part)?;
        let (identities, orderings) = (self.identity.rows(&unkeyed)?, self.ordering.rows(&unkeyed)?);
        for (row, place) in rows {
            let identity = identities.as_ref().map(|rows| rows.row(*row).as_ref().into()).unwrap_or_default();
            let ordering = orderings.as_ref().filter(|_| self.has_ordering(&unkeyed, *row));
            self.candidates.entry(identity).or_default().push(Candidate {
                place: place.clone(),
                is_old_image: part.changes.ops[*row] == Op::Before,
                ordering: ordering.map(|rows| rows.row(*row).owned()),
                is_superseded: false,
            });
        }
        Ok(())
    }

    /// Compares the candidates with the changes that the table has taken.
    fn compare(&mut self, part: &Decoded, rewound: &Rewound, replay: &ReplayPlan) -> Result<()> {
        let unkeyed = self.transform(part)?;
        let Some(identities) = self.identity.rows(&unkeyed)? else { return Ok(()) };
        let orderings = self.ordering.rows(&unkeyed)?;
        let skips_nulls = self.table.spec.inputs.iter().any(|own| own.name == self.input.name && own.skips_nulls);
        for row in (0..identities.num_rows()).filter(|row| unkeyed.passed_over.binary_search(row).is_err()) {
            let ordering = orderings.as_ref().filter(|_| self.has_ordering(&unkeyed, row)).map(|rows| rows.row(row));
            let Some(candidates) = self.candidates.get_mut(identities.row(row).as_ref()) else { continue };
            let place = Place::of(&part.origins, &part.origins.rows[row]);
            if replay.keys.contains_key(&place) {
                continue;
            }
            let is_whole = !skips_nulls && unkeyed.unchanged.iter().all(|(other, _)| *other != row);
            for candidate in candidates {
                let by_ordering = ordering.zip(candidate.ordering.as_ref()).map(|(own, other)| own.cmp(&other.row()));
                let is_later = match by_ordering {
                    None | Some(Ordering::Equal) => rewound.is_later(&place, &candidate.place),
                    Some(order) => Some(order.is_gt()),
                };
                let other = part.origins.place(&part.origins.rows[row]);
                let why = match is_later {
                    Some(false) => continue,
                    Some(true) if is_whole => {
                        candidate.is_superseded = true;
                        continue;
                    }
                    Some(true) => format!("{other} has changed some columns of its row since"),
                    None => format!("{other} changes the same row, and it is not known which of the two came first"),
                };
                replay.kept.lock().insert(candidate.place.clone(), why);
            }
        }
        Ok(())
    }

    /// Drops the candidates that a table without a key has. Their record keys there are those of the rejects table.
    fn drop_stored(&mut self, replay: &ReplayPlan) -> Result<()> {
        let Some(candidates) = self.candidates.values_mut().next() else { return Ok(()) };
        let mut absent: HashSet<_> = candidates.iter().map(|one| replay.keys[&one.place].as_str()).collect();
        let snapshot = Snapshot::new(Arc::new(Table::open(&self.table.spec.storage)?), None)?;
        for rows in snapshot.scan(snapshot.schema.select([RECORD_KEY])?, &Pruning::default())?.into_iter().flatten() {
            for key in rows?[RECORD_KEY].as_string::<i32>().iter().flatten() {
                absent.remove(key);
            }
        }
        candidates.retain(|one| absent.contains(replay.keys[&one.place].as_str()));
        Ok(())
    }
}

/// The survey of one source.
pub struct Survey<'a> {
    plan: &'a SourcePlan,
    place: usize,
    source: &'a dyn Source,
    stop: &'a Flag,
}

impl<'a> Survey<'a> {
    /// `source` is the one at this place in the plan.
    pub fn new(plan: &'a SourcePlan, place: usize, source: &'a dyn Source, stop: &'a Flag) -> Self {
        Self { plan, place, source, stop }
    }

    /// Says which tables want each of the records of the plan, or why it stays.
    pub fn run(&self, replay: &mut ReplayPlan) -> Result<()> {
        let inputs = self.plan.inputs_from(self.place);
        let mut targets = inputs.map(|(table, input)| Target::new(table, input)).collect::<Result<Vec<_>>>()?;
        let places: Vec<_> = replay.keys.keys().cloned().collect();
        let keep_all = |why: &str| replay.kept.lock().extend(places.iter().map(|one| (one.clone(), why.to_owned())));
        let with_later = targets.iter().any(Target::is_keyed);
        let rewind = |position| self.source.rewind(Rewind { position: &position, places: &places, with_later });
        let Some(rewound) = self.position(&targets)?.map(rewind).transpose()?.flatten() else {
            keep_all("only records of files, topics and databases can be read again");
            return Ok(());
        };
        keep_all("its source no longer has it, or it is of no table of the pipeline");
        self.find(&rewound, &mut targets, replay)?;
        if targets.iter().any(|target| target.is_keyed() && !target.candidates.is_empty()) {
            self.scan(&rewound, |parts| {
                for (number, part) in &parts.tables {
                    let mut own = targets.iter_mut().filter(|target| target.input.source_table == *number);
                    own.try_for_each(|target| target.compare(part, &rewound, replay))?;
                }
                Ok(())
            })?;
        }
        for target in targets.iter_mut().filter(|target| !target.is_keyed()) {
            target.drop_stored(replay)?;
            *replay.keyless.get_mut().entry(target.table.spec.storage.root().to_owned()).or_default() += 1;
        }
        conclude(&targets, &rewound, replay);
        Ok(())
    }

    fn position(&self, targets: &[Target]) -> Result<Option<Position>> {
        let Some(target) = targets.first() else { return Ok(None) };
        let mut progress = Progress::load(&Table::open(&target.table.spec.storage)?)?.1;
        Ok(PassedDdl::split(progress.positions.remove(&target.input.name)).0)
    }

    fn scan(&self, rewound: &Rewound, mut visit: impl FnMut(Parts) -> Result<()>) -> Result<()> {
        let demand = self.plan.demand(self.place, true);
        scan_source(self.source, Some(&rewound.position), &demand, self.stop, |parts, has_ddl| {
            if has_ddl || !parts.schema_changes.is_empty() {
                return Err(Error::Refused(format!(
                    "the columns of {} have changed near its rejected records, so they cannot be read as they were; \
                     remove those from before the change with `lakerace delete`",
                    self.plan.sources[self.place].name
                )));
            }
            visit(parts).map(ControlFlow::Continue)
        })
    }

    fn find(&self, rewound: &Rewound, targets: &mut [Target], replay: &ReplayPlan) -> Result<()> {
        let redaction = Redaction::new(self.plan);
        self.scan(rewound, |parts| {
            for (number, part) in &parts.tables {
                let mut kept = replay.kept.lock();
                let places = part.origins.rows.iter().map(|origin| Place::of(&part.origins, origin));
                let rows: Vec<_> = places.enumerate().filter(|(_, place)| replay.keys.contains_key(place)).collect();
                for target in targets.iter_mut().filter(|target| target.input.source_table == *number) {
                    if part.truncates {
                        target.candidates.values_mut().flatten().for_each(|one| one.is_superseded = true);
                    }
                    if !rows.is_empty() {
                        target.add_candidates(part, &rows)?;
                        rows.iter().for_each(|(_, place)| drop(kept.remove(place)));
                    }
                }
                for reject in &part.rejects {
                    let place = Place::of(&part.origins, &reject.origin);
                    if replay.keys.contains_key(&place) {
                        kept.insert(place, redaction.reason(reject.reason.clone(), false));
                    }
                }
            }
            Ok(())
        })
    }
}

/// A record that stays is given to no table.
fn conclude(targets: &[Target], rewound: &Rewound, replay: &mut ReplayPlan) {
    let kept = replay.kept.get_mut();
    let mut superseded = HashSet::new();
    for target in targets {
        let spec = &target.table.spec;
        let obstacle = match &rewound.lost {
            _ if spec.keeps_history => Some(format!("{} keeps history, which takes no version late", spec.name)),
            _ if spec.overwrites() => Some(format!("{} is overwritten by each run", spec.name)),
            Some(file) if target.is_keyed() => Some(format!("{file} is gone, and may have changed its row since")),
            _ => None,
        };
        for candidate in target.candidates.values().flatten() {
            let place = candidate.place.clone();
            match &obstacle {
                Some(why) => drop(kept.insert(place, why.clone())),
                None if candidate.is_superseded => drop(superseded.insert(place)),
                None => replay.wanted.entry(place).or_default().push((spec.name.clone(), candidate.is_old_image)),
            }
        }
    }
    replay.wanted.retain(|place, _| !kept.contains_key(place));
    superseded.retain(|place| !kept.contains_key(place) && !replay.wanted.contains_key(place));
    replay.superseded = superseded.len();
    // Until a job has given them to their tables.
    kept.extend(replay.wanted.keys().map(|place| (place.clone(), super::source::UNREAD.to_owned())));
}
