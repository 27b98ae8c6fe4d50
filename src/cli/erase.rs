//! `erase`.

use super::arguments::PipelineArguments;
use super::run::{load, run_once};
use super::signals::stop_flag;
use crate::base::error::{Error, Result};
use crate::pipeline::Environment;
use crate::runtime::erase::Erasure;
use crate::runtime::verify::is_running;

/// Runs `erase`: removes the rows of a table that match a condition, and all that the pipeline has made of them.
pub fn erase(pipeline: &PipelineArguments, table: &str, condition: &str) -> Result<()> {
    let environment = Environment { connects: true, stop: stop_flag()?, ..Environment::default() };
    let (plan, stop) = (load(pipeline, None, &environment)?, &environment.stop);
    let mut erasure = Erasure::new(&plan, table, condition, stop)?;
    let is_running = is_running(&plan)?;
    let catch_up = || run_once(load(pipeline, None, &environment)?, &environment, "erasure");
    // Changes that wait in the source would bring the rows back.
    if !is_running {
        catch_up()?;
    }
    erasure.delete_rows()?;
    erasure.renew_stages(is_running)?;
    if !is_running && !erasure.stages().is_empty() {
        catch_up()?;
    }
    erasure.purge()?;
    if !erasure.remains.is_empty() {
        return Err(Error::Refused(format!("copies may remain:\n  - {}", erasure.remains.join("\n  - "))));
    }
    log::info!("the rows are in no file of the pipeline");
    Ok(())
}
