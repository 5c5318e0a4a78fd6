mod locality;
pub(crate) use locality::{Locality, localities};
