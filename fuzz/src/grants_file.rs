//! A grants file. What it declares can be written to the store, and exported again.

use crate::source::grants::file;

pub fn run(input: &[u8]) -> usize {
    let saved = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&saved, input).unwrap();
    let Ok(files) = file::load(&[saved.path().into()]) else {
        return 0;
    };
    for role in files.roles.values() {
        assert!(!role.workloads().is_empty() && !role.paths.is_empty());
        if let Some(images) = role.demands.images_as_named() {
            assert_eq!(
                cloudtaser_store::Demands::new(role.demands.require_enforced, &images),
                role.demands
            );
        }
    }
    1
}
