//! The audit log as a file that is read while it is written. The first byte says where the writer pauses.

use std::io::Write;

use cloudtaser_audit::{Expectations, Reader, verify};

pub fn run(input: &[u8]) -> usize {
    let Some((pause, content)) = input.split_first() else {
        return 0;
    };
    let folder = tempfile::tempdir().unwrap();
    let mut file = tempfile::NamedTempFile::new_in(&folder).unwrap();
    let (mut reader, mut lines) = (Reader::new(file.path()), Vec::new());
    for part in content.chunks(usize::from(*pause) + 1) {
        file.write_all(part).unwrap();
        lines.extend(std::iter::from_fn(|| reader.next_line().unwrap()));
    }
    assert!(
        lines.iter().eq(content
            .split_inclusive(|byte| *byte == b'\n')
            .filter(|line| line.ends_with(b"\n")))
    );
    // No key is trusted, so no record may pass.
    let found = verify(file.path(), &Expectations::default()).unwrap();
    assert!(found.last.is_none());
    lines.len()
}
