//! The header `Range`.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ByteRange {
    /// Both ends count.
    From {
        first: u64,
        last: Option<u64>,
    },
    Last(u64),
}

impl ByteRange {
    /// S3 ignores a header that is malformed or has several ranges.
    pub fn parse(header: &str) -> Option<Self> {
        match header.trim().strip_prefix("bytes=")?.split_once('-')? {
            ("", count) => Some(Self::Last(count.parse().ok()?)),
            (first, "") => Some(Self::From {
                first: first.parse().ok()?,
                last: None,
            }),
            (first, last) => {
                let first = first.parse().ok()?;
                let last = last.parse().ok()?;
                (first <= last).then_some(Self::From {
                    first,
                    last: Some(last),
                })
            }
        }
    }

    /// Returns nothing if it has no byte of an object of this size.
    pub fn within(self, size: u64) -> Option<Range<u64>> {
        let range = match self {
            Self::From { first, last } => {
                first..last.map_or(size, |last| last.saturating_add(1).min(size))
            }
            Self::Last(count) => size.saturating_sub(count)..size,
        };
        (!range.is_empty()).then_some(range)
    }
}

/// `0-9`, for the first ten bytes.
pub fn spelt(range: &Range<u64>) -> String {
    format!("{}-{}", range.start, range.end.saturating_sub(1))
}

/// The range and the whole size in a `Content-Range`.
pub fn parse_content_range(header: &str) -> Option<(Range<u64>, u64)> {
    let (range, size) = header.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    Some((
        first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?,
        size.parse().ok()?,
    ))
}
