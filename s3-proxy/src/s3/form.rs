//! The `multipart/form-data` of an upload from a browser's form.
//!
//! No library tells a file's length before its content, which the backend needs. So a large file must be the form's last
//! field, as S3 asks anyway.

use std::collections::BTreeMap;

use bytes::Bytes;
use memchr::memmem::Finder;

use super::error::{Error, Result};
use super::payload::Payload;
use super::stream::{Reader, Source, of_bytes};

/// S3's own limit for all that precedes the file.
const MAX_FIELD_BYTES: usize = 20 * 1024;
const MAX_BYTES_IN_MEMORY: u64 = 256 * 1024;
const CLOSING: &[u8] = b"--\r\n";

/// By their names in lower case.
pub type Fields = BTreeMap<String, String>;

pub struct Form {
    pub fields: Fields,
    pub file_name: String,
    reader: Reader,
    delimiter: Vec<u8>,
    /// From the file's start to the body's end.
    left: u64,
}

struct File {
    reader: Reader,
    delimiter: Finder<'static>,
    left: u64,
    /// The end of what has passed, in which a delimiter may have begun.
    recent: Vec<u8>,
}

impl Form {
    /// Reads up to the file's content.
    pub async fn read(content_type: &str, length: u64, mut reader: Reader) -> Result<Self> {
        let boundary = parameter(content_type, "boundary")
            .ok_or_else(|| malformed("its type is not multipart/form-data"))?;
        let delimiter = format!("\r\n--{boundary}");
        // With this start, the first delimiter looks like the others.
        let mut text = b"\r\n".to_vec();
        let file_headers = loop {
            let line = reader.read_line(MAX_FIELD_BYTES).await?;
            text.extend(&line);
            if line.is_empty() || text.len() > MAX_FIELD_BYTES {
                return Err(malformed("it has no field `file` in its first 20 KB"));
            }
            if line == b"\r\n"
                && let Some((_, last)) = String::from_utf8_lossy(&text).rsplit_once(&delimiter)
                && last.find("\r\n\r\n").is_some_and(|end| {
                    name_in(last.get(..end).unwrap_or_default()).as_deref() == Some("file")
                })
            {
                break last.to_owned();
            }
        };
        let left = length.saturating_sub(text.len() as u64 - 2);
        let text = String::from_utf8(text).map_err(|_| malformed("a field is not UTF-8"))?;
        let parts = text
            .split(&delimiter)
            .skip(1)
            .filter_map(|part| part.split_once("\r\n\r\n"));
        let mut fields = Fields::from_iter(
            parts.filter_map(|(headers, value)| Some((name_in(headers)?, value.into()))),
        );
        fields.remove("file");
        let file_name = parameter(&file_headers, "filename").unwrap_or_default();
        let file_name = file_name
            .rsplit(['/', '\\'])
            .next()
            .unwrap_or_default()
            .into();
        Ok(Self {
            fields,
            file_name,
            reader,
            delimiter: delimiter.into(),
            left,
        })
    }

    pub async fn into_file(self) -> Result<Payload> {
        let delimiter = Finder::new(&self.delimiter).into_owned();
        if self.left <= MAX_BYTES_IN_MEMORY {
            let mut rest = self.reader.read_to_end(self.left as usize).await?;
            rest.truncate(delimiter.find(&rest).ok_or_else(Error::incomplete_body)?);
            return Ok(Payload::unchecked(rest.len() as u64, of_bytes(rest)));
        }
        let left = self
            .left
            .saturating_sub((self.delimiter.len() + CLOSING.len()) as u64);
        let file = File {
            reader: self.reader,
            delimiter,
            left,
            recent: Vec::new(),
        };
        Ok(Payload::unchecked(left, file.into_stream()))
    }
}

impl Source for File {
    async fn next_piece(&mut self) -> Result<Option<Bytes>> {
        let not_last = || malformed("a field follows the file. Make the file the last one");
        let length = self.delimiter.needle().len();
        if self.left == 0 {
            let mut rest = Vec::new();
            self.reader
                .append_exactly(length + CLOSING.len(), &mut rest)
                .await?;
            return if rest == [self.delimiter.needle(), CLOSING].concat() {
                Ok(None)
            } else {
                Err(not_last())
            };
        }
        let piece = self
            .reader
            .read_up_to(usize::try_from(self.left).unwrap_or(usize::MAX))
            .await?;
        if piece.is_empty() {
            return Err(Error::incomplete_body());
        }
        self.left -= piece.len() as u64;
        self.recent.extend_from_slice(&piece);
        if self.delimiter.find(&self.recent).is_some() {
            return Err(not_last());
        }
        self.recent
            .drain(..self.recent.len().saturating_sub(length));
        Ok(Some(piece))
    }
}

fn name_in(headers: &str) -> Option<String> {
    Some(parameter(headers, "name")?.to_ascii_lowercase())
}

/// The value of `; name=value` or `; name="value"`.
fn parameter<'a>(header: &'a str, name: &str) -> Option<&'a str> {
    let (_, rest) = [format!("; {name}="), format!(";{name}=")]
        .iter()
        .find_map(|start| header.split_once(start))?;
    match rest.strip_prefix('"') {
        Some(quoted) => quoted.split('"').next(),
        None => rest.split([';', '\r']).next(),
    }
}

fn malformed(why: &str) -> Error {
    Error::bad_request(
        "MalformedPOSTRequest",
        format!("The form cannot be used, since {why}."),
    )
}
