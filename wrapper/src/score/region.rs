//! What `/proc/self/smaps` says of one mapping.

use std::ops::Range;

pub struct Region {
    flags: String,
    pub is_secret: bool,
    pub is_guarded: bool,
}

impl Region {
    pub fn around(address: usize, smaps: &str) -> Self {
        let range = |line: &str| -> Option<Range<usize>> {
            let (start, end) = line.split_once(' ')?.0.split_once('-')?;
            Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
        };
        let mut from_its_heading = smaps
            .lines()
            .skip_while(|line| range(line).is_none_or(|it| !it.contains(&address)));
        let heading = from_its_heading.next().unwrap_or_default();
        let flags = from_its_heading
            .find_map(|line| line.strip_prefix("VmFlags:"))
            .unwrap_or_default()
            .into();
        let guards = Vec::from_iter(
            smaps
                .lines()
                .filter(|line| line.contains(" ---p "))
                .filter_map(range),
        );
        let is_guarded = range(heading).is_some_and(|own| {
            guards.iter().any(|guard| guard.end == own.start)
                && guards.iter().any(|guard| guard.start == own.end)
        });
        Self {
            flags,
            is_secret: heading.contains("/secretmem"),
            is_guarded,
        }
    }

    pub fn has_flag(&self, flag: &str) -> bool {
        self.flags.split_whitespace().any(|it| it == flag)
    }
}
