//! Finds the shared libraries that a program loads. `ldd` would run the program's loader, which fails for another
//! architecture.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use elf::ElfBytes;
use elf::abi::{DT_NEEDED, ELFMAGIC, PT_INTERP};
use elf::endian::AnyEndian;

use crate::build::Build;

/// Each path starts at the build's root. The loader is among them.
pub fn shared_libraries(program: &Path, build: &Build) -> Result<BTreeSet<PathBuf>> {
    let mut found = BTreeSet::new();
    let mut unread = vec![program.to_owned()];
    while let Some(file) = unread.pop() {
        let names =
            names_loaded_by(&file).with_context(|| format!("cannot read {}", file.display()))?;
        for name in names {
            let library = locate(&name, build).with_context(|| {
                format!(
                    "{} needs {name}, which {} lacks",
                    file.display(),
                    build.root.display()
                )
            })?;
            if found.insert(library.clone()) {
                unread.push(build.root.join(library));
            }
        }
    }
    Ok(found)
}

/// The loader is named by its whole path. A script names nothing.
fn names_loaded_by(file: &Path) -> Result<Vec<String>> {
    let bytes = fs::read(file)?;
    let mut names = Vec::new();
    if !bytes.starts_with(&ELFMAGIC) {
        return Ok(names);
    }
    let elf = ElfBytes::<AnyEndian>::minimal_parse(&bytes)?;
    for segment in elf
        .segments()
        .into_iter()
        .flatten()
        .filter(|segment| segment.p_type == PT_INTERP)
    {
        names.push(
            CStr::from_bytes_until_nul(elf.segment_data(&segment)?)?
                .to_str()?
                .to_owned(),
        );
    }
    if let (Some(dynamic), Some((_, strings))) = (elf.dynamic()?, elf.dynamic_symbol_table()?) {
        for entry in dynamic.iter().filter(|entry| entry.d_tag == DT_NEEDED) {
            names.push(strings.get(usize::try_from(entry.d_val())?)?.to_owned());
        }
    }
    Ok(names)
}

/// These are the folders that the loader searches without a cache.
fn locate(name: &str, build: &Build) -> Option<PathBuf> {
    if let Some(path) = name.strip_prefix('/') {
        return Some(path.into());
    }
    let triple = format!("{}-linux-gnu", build.architecture.machine());
    let folders = [
        format!("lib/{triple}"),
        format!("usr/lib/{triple}"),
        "lib64".into(),
        "usr/lib64".into(),
        "usr/lib".into(),
    ];
    folders
        .iter()
        .map(|folder| Path::new(folder).join(name))
        .find(|path| build.root.join(path).exists())
}
