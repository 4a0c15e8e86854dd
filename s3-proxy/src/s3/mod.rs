//! S3's wire formats.
//!
//! Signatures and chunks are checked here. `aws-sigv4` only signs. `s3s` before 0.15 accepts unsigned `x-amz-` headers
//! and wrong trailing checksums, and later versions need Rust 1.96.

pub mod authentication;
pub mod checksum;
pub mod chunked;
pub mod error;
pub mod etag;
pub mod form;
pub mod form_policy;
pub mod headers;
pub mod payload;
pub mod query;
pub mod range;
pub mod request;
pub mod signature;
pub mod stream;
pub mod xml;
