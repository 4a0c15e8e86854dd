//! The S3 proxy. It keeps no state: all that it needs to know of an object or an upload is in the bucket.
//!
//! | Module | Job |
//! |---|---|
//! | [`s3`] | S3's wire formats, for both sides. No socket. |
//! | `eu` | Data keys and secrets, from a Port. |
//! | `backend` | Requests to the bucket's provider. |
//! | `operations` | One client's request, as requests to the backend. |
//! | `server`, `rewrite` | The two users of those. |

mod backend;
mod client_body;
mod eu;
mod metrics;
mod operations;
pub mod rewrite;
pub mod s3;
pub mod server;
pub mod settings;
