//! A template, from its text to its output. The input is the template, and then after a NUL one of its secret's fields.

use std::sync::Arc;

use cloudtaser_protocol::stand_ins::TemplateText;
use cloudtaser_protocol::{Secret, WantedDocument};
use cloudtaser_store::{MountKind, SecretReply};
use cloudtaser_template::{Inputs, RenderError, Template};
use serde_json::json;

/// An error that has it has quoted a value, unless the template spells it too.
const MARKER: &str = "zq7Kx2vW";

pub fn run(input: &[u8]) -> usize {
    let input = String::from_utf8_lossy(input);
    let (text, field) = input.split_once('\0').unwrap_or((&input, ""));
    let Ok(template) = Template::parse(&TemplateText {
        text: text.into(),
        delimiters: None,
    }) else {
        return 0;
    };
    let whole = render(&template, field, false);
    assert!(
        whole == render(&template, field, true),
        "the parts that leave the EU are not all that it uses"
    );
    if let Err(error) = &whole
        && !input.contains(MARKER)
    {
        assert!(!format!("{error:?}").contains(MARKER));
    }
    crate::accepted([true, whole.is_ok()])
}

fn render(
    template: &Template,
    field: &str,
    only_what_it_needs: bool,
) -> Result<Secret, RenderError> {
    let data = json!({ "a": field, "pw": MARKER, "n": 1.5, "list": [MARKER, { "b": true }], "map": { "a": MARKER, "z": null } });
    let reply = json!({ "data": data }).to_string();
    let mut inputs = Inputs::default();
    for (path, pointers) in &template.needs().reads {
        let reading = SecretReply::parse(reply.as_bytes()).unwrap().into_reading(
            path.to_string(),
            &MountKind::Kv1,
            0,
        );
        let mut wanted = WantedDocument {
            path: path.clone(),
            pointers: pointers.clone(),
            is_optional: false,
        };
        if !only_what_it_needs {
            wanted.pointers.insert(String::new());
        }
        let document = reading
            .unwrap()
            .document
            .only(&Vec::from_iter(wanted.parts()))
            .unwrap();
        inputs
            .add_document(path.clone(), document.expose())
            .unwrap();
    }
    template.render(&Arc::new(inputs))
}
