//! Builds OCI images from files, and pushes them with skopeo. It needs no container engine and no root.
//! The same files always give the same image.

mod build;
mod image;
mod layout;
mod libraries;
mod push;

pub use build::{Architecture, Build};
pub use image::{DISK_TOOLS_FOLDER, Image, host_platform};
pub use layout::write_layout;
pub use push::push;
