//! The programs of one architecture.

use std::path::{Path, PathBuf};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Architecture {
    Amd64,
    Arm64,
}

#[derive(Clone)]
pub struct Build {
    pub architecture: Architecture,
    pub folder: PathBuf,
    /// The root under which the libraries are that the programs load.
    pub root: PathBuf,
}

impl Architecture {
    pub const HOST: Self = if cfg!(target_arch = "aarch64") {
        Self::Arm64
    } else {
        Self::Amd64
    };

    /// As `uname -m` prints it.
    pub fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    /// As Debian and Kubernetes name it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    pub fn platform(self) -> String {
        format!("linux/{}", self.name())
    }
}

impl Build {
    /// From `scripts/build-release`.
    pub fn native(folder: &Path) -> Self {
        Self {
            architecture: Architecture::HOST,
            folder: folder.into(),
            root: "/".into(),
        }
    }

    /// From `scripts/build-arm64`.
    pub fn cross_arm64(folder: &Path) -> Self {
        Self {
            architecture: Architecture::Arm64,
            folder: folder.into(),
            root: folder.join("root"),
        }
    }
}
