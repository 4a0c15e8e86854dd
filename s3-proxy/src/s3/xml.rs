//! An XML document as a tree. Text stays escaped, so what the proxy does not change passes as it was written.

use quick_xml::Reader;
use quick_xml::escape::{escape, unescape};
use quick_xml::events::{BytesStart, Event};

use super::error::{Error, Result};
use super::query::Query;

/// A listing of a thousand versions with the longest keys takes 4 MB.
pub const MAX_BYTES: usize = 8 << 20;
const MAX_DEPTH: usize = 16;
const MAX_ELEMENTS: usize = 100_000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Element {
    pub name: String,
    /// With the space before them.
    attributes: String,
    escaped_text: String,
    pub children: Vec<Element>,
}

impl Element {
    pub fn parse(xml: &[u8]) -> Result<Self> {
        let text = str::from_utf8(xml).map_err(|_| Error::malformed_xml())?;
        parse(text).ok_or_else(Error::malformed_xml)
    }

    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            ..Self::default()
        }
    }

    pub fn root(name: &str) -> Self {
        Self {
            attributes: r#" xmlns="http://s3.amazonaws.com/doc/2006-03-01/""#.into(),
            ..Self::new(name)
        }
    }

    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Self> {
        self.children.iter().filter(move |child| child.name == name)
    }

    /// The text of the first child of that name.
    pub fn get(&self, name: &str) -> Option<String> {
        Some(unescape(&self.all(name).next()?.escaped_text).ok()?.into())
    }

    pub fn set(&mut self, name: &str, text: impl ToString) {
        let escaped_text = escape(text.to_string()).into();
        match self.children.iter_mut().find(|child| child.name == name) {
            Some(child) => child.escaped_text = escaped_text,
            None => self.children.push(Self {
                escaped_text,
                ..Self::new(name)
            }),
        }
    }

    pub fn with(mut self, name: &str, text: impl ToString) -> Self {
        self.set(name, text);
        self
    }

    /// Those of a `Tagging` document.
    pub fn tags(&self) -> Query {
        let tags = self.all("TagSet").flat_map(|set| set.all("Tag"));
        let pairs = tags.map(|tag| {
            (
                tag.get("Key").unwrap_or_default(),
                tag.get("Value").unwrap_or_default(),
            )
        });
        Query(pairs.collect())
    }

    pub fn to_document(&self) -> String {
        let mut xml = String::from("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n");
        self.write(&mut xml);
        xml
    }

    fn write(&self, xml: &mut String) {
        xml.extend(["<", &self.name, &self.attributes, ">", &self.escaped_text]);
        self.children.iter().for_each(|child| child.write(xml));
        xml.extend(["</", &self.name, ">"]);
    }

    fn starting_with(tag: &BytesStart<'_>) -> Option<Self> {
        Some(Self {
            attributes: text_of(tag.attributes_raw())?.into(),
            ..Self::new(text_of(tag.name().as_ref())?)
        })
    }
}

fn parse(xml: &str) -> Option<Element> {
    let mut reader = Reader::from_str(xml);
    reader.config_mut().expand_empty_elements = true;
    let mut open = Vec::<Element>::new();
    let mut count = 0;
    loop {
        let text = match reader.read_event().ok()? {
            Event::Start(tag) if open.len() < MAX_DEPTH && count < MAX_ELEMENTS => {
                count += 1;
                open.push(Element::starting_with(&tag)?);
                continue;
            }
            Event::End(_) => {
                let ended = open.pop()?;
                match open.last_mut() {
                    Some(parent) => parent.children.push(ended),
                    None => return Some(ended),
                }
                continue;
            }
            Event::Text(text) => text_of(&*text)?.to_owned(),
            Event::GeneralRef(name) => format!("&{};", text_of(&*name)?),
            Event::CData(text) => escape(text_of(&*text)?).into(),
            Event::Comment(_) | Event::Decl(_) | Event::PI(_) => continue,
            Event::Start(_) | Event::Empty(_) | Event::DocType(_) | Event::Eof => return None,
        };
        if let Some(element) = open.last_mut() {
            element.escaped_text += &text;
        }
    }
}

fn text_of(bytes: &(impl AsRef<[u8]> + ?Sized)) -> Option<&str> {
    str::from_utf8(bytes.as_ref()).ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_key_stays_text(key in "[ <>&;#\"'a\\]\né]{0,12}") {
            let document = Element::root("List").with("Key", &key).with("Size", 1).to_document();
            let parsed = Element::parse(document.as_bytes()).unwrap();
            prop_assert_eq!(parsed.get("Key"), Some(key));
            prop_assert_eq!(parsed.to_document(), document);
        }
    }
}
