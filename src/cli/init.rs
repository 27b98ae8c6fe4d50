//! `init`: prints or saves a starter pipeline.

use std::io::{ErrorKind, Write};
use std::path::Path;

use super::arguments::InitArguments;
use super::print;
use crate::base::error::{Error, Result};
use crate::pipeline::flink::Translation;
use crate::pipeline::starter::{Starter, StarterRequest};
use crate::publish::iceberg;
use crate::runtime;

/// Runs `init`. It never overwrites a file, and only warns if the pipeline cannot run yet.
pub fn init(InitArguments { sample, output, property, schema_registry, header }: InitArguments) -> Result<()> {
    if let Some(path) = output.as_deref().filter(|path| path.exists()) {
        return Err(taken(path));
    }
    if let Some(translation) = Translation::of_file(Path::new(&sample))? {
        let (text, variables) =
            translation.into_text(&Path::new(&sample).file_stem().unwrap_or_default().to_string_lossy());
        let is_elsewhere = |output: &Path| output.parent() != Path::new(&sample).parent();
        if output.as_deref().is_some_and(is_elsewhere) {
            log::warn!("relative paths start at a pipeline's folder, and this one is not beside {sample}");
        }
        return give(&text, &variables, output.as_deref());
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
    give(&starter.text, &starter.variables, output.as_deref())?;
    let file = output.as_ref().map_or("FILE".into(), |path| path.display().to_string());
    let warehouse = base.join("lake").join(starter.plan.specs().next().map_or("TABLE", |spec| &spec.name));
    log::info!("next: `lakerace run {file} --once`, and then `lakerace read {}`", warehouse.display());
    let view = warehouse.join(iceberg::FOLDER).display().to_string().replace('\'', "''");
    log::info!("or in DuckDB: SELECT * FROM iceberg_scan('{view}');");
    Ok(())
}

fn taken(path: &Path) -> Error {
    Error::Usage(format!("{} exists; remove it, or name another file", path.display()))
}

/// Prints a pipeline, or writes it to a new file.
fn give(text: &str, variables: &[String], output: Option<&Path>) -> Result<()> {
    match output {
        None => print(text.as_bytes())?,
        Some(path) => {
            (std::fs::File::create_new(path).and_then(|mut file| file.write_all(text.as_bytes()))).map_err(|error| {
                match error.kind() {
                    ErrorKind::AlreadyExists => taken(path),
                    _ => Error::storage("write", path.display(), error),
                }
            })?
        }
    }
    for variable in variables {
        log::warn!("the pipeline holds no secret, so set the variable {variable} before you run it");
    }
    Ok(())
}
