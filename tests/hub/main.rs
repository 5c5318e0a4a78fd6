//! What needs the `hub` feature. It is apart from the suite, so that turning the feature on does not rebuild that.

mod client;
#[expect(dead_code, reason = "the suite uses the rest")]
#[path = "../suite/models/support.rs"]
mod models;
mod published;
mod results;
mod server;
#[expect(dead_code, reason = "the suite uses the rest")]
#[path = "../suite/support.rs"]
mod support;
