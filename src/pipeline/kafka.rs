//! Checks a `kafka` source.

use std::sync::Arc;

use super::sources::Site;
use crate::error::Result;
use crate::source::Source;

/// `None` if its tables cannot be known without connecting, and the site does not connect.
pub fn plan(site: &Site) -> Result<Option<Arc<dyn Source>>> {
    Err(site.node.at(&["type"]).mistake("this version has no kafka source"))
}
