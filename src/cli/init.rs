//! `init`: prints or saves a starter pipeline.

use std::io::{ErrorKind, Write};
use std::path::Path;

use super::arguments::InitArguments;
use super::print;
use crate::base::error::{Error, Result};
use crate::pipeline::starter::{Starter, StarterRequest};
use crate::publish::iceberg;
use crate::runtime;

/// Runs `init`. It never overwrites a file, and only warns if the pipeline cannot run yet.
pub fn init(InitArguments { sample, output, property, schema_registry, header }: InitArguments) -> Result<()> {
    let taken = |path: &Path| Error::Usage(format!("{} exists; remove it, or name another file", path.display()));
    if let Some(path) = output.as_deref().filter(|path| path.exists()) {
        return Err(taken(path));
    }
    let base = output.as_deref().and_then(Path::parent).unwrap_or(Path::new(""));
    let mut starter = Starter::new(&StarterRequest {
        sample: &sample,
        base,
        properties: &property,
        schema_registry,
        has_header: header,
    })?;
    if let Err(error) = runtime::check(&mut starter.plan, true) {
        log::warn!("before the pipeline can run: {error}");
    }
    match &output {
        None => print(starter.text.as_bytes())?,
        Some(path) => (std::fs::File::create_new(path).and_then(|mut file| file.write_all(starter.text.as_bytes())))
            .map_err(|error| match error.kind() {
                ErrorKind::AlreadyExists => taken(path),
                _ => Error::storage("write", path.display(), error),
            })?,
    }
    for variable in &starter.variables {
        log::warn!("the pipeline holds no secret, so set the variable {variable} before you run it");
    }
    let file = output.as_ref().map_or("FILE".into(), |path| path.display().to_string());
    let warehouse = base.join("lake").join(starter.plan.specs().next().map_or("TABLE", |spec| &spec.name));
    log::info!("next: `lakerace run {file} --once`, and then `lakerace read {}`", warehouse.display());
    let view = warehouse.join(iceberg::FOLDER).display().to_string().replace('\'', "''");
    log::info!("or in DuckDB: SELECT * FROM iceberg_scan('{view}');");
    Ok(())
}
