//! `tests/tests/black_box/templates.rs` compares the output with the real agent's. These tests have what it cannot show.

use std::sync::Arc;

use cloudtaser_protocol::stand_ins::TemplateText;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;

use crate::{Inputs, RenderError, Template, bytes, functions};

const MARKER: &str = "hunter2";

fn parse(text: &str) -> Result<Template, String> {
    let text = TemplateText {
        text: text.into(),
        delimiters: None,
    };
    Template::parse(&text).map_err(|mistake| mistake.to_string())
}

/// The template runs within the fields of one secret.
fn render_with(fields: serde_json::Value, body: &str) -> Result<Vec<u8>, String> {
    let mut inputs = Inputs::default();
    let document = json!({ "Data": { "data": fields } }).to_string();
    inputs
        .add_document("kv/db".parse().unwrap(), document.as_bytes())
        .unwrap();
    let template = parse(&format!(
        r#"{{{{ with (secret "kv/db").Data.data }}}}{body}{{{{ end }}}}"#
    ))?;
    match template.render(&Arc::new(inputs)) {
        Ok(output) => Ok(output.expose().to_vec()),
        Err(RenderError::Failed(mistake)) => Err(mistake.to_string()),
        Err(other) => Err(format!("{other:?}")),
    }
}

fn render(body: &str) -> Result<String, String> {
    let fields = json!({ "pw": MARKER, "list": [MARKER], "map": { MARKER: MARKER }, "null": null });
    render_with(fields, body).map(|output| String::from_utf8(output).unwrap())
}

#[test]
fn a_mistake_is_refused_with_its_line() {
    let deep = "{{ if 1 }}".repeat(33) + &"{{ end }}".repeat(33);
    let chained = format!(
        "{{{{ if 1 }}}}{}{{{{ end }}}}",
        "{{else\tif 1}}".repeat(2000)
    );
    for (text, cause) in [
        ("{{ if }}{{ end }}", "line 2: "),
        ("{{ 1 ", "Correct the syntax"),
        ("{{ toYaml 1 }}", "no function toYaml. Did you mean toYAML?"),
        (r#"{{ file "/etc/passwd" }}"#, "no function file"),
        (
            r#"{{ trimSpace "a" "b" }}"#,
            "given 2 arguments, and takes 1",
        ),
        (r#"{{ secret (printf "kv/%s" "db") }}"#, "not literal"),
        (r#"{{ $path := "kv/db" }}{{ secret $path }}"#, "not literal"),
        (
            r#"{{ secret "kv/db?version=1" }}"#,
            "only the latest version",
        ),
        (
            r#"{{ secret "auth/token/lookup-self" }}"#,
            "never delivered",
        ),
        (
            r#"{{ secret "kv/db" "pw=new" }}"#,
            "nothing else is ever written to",
        ),
        (
            r#"{{ pkiCert "pki/sign/web" "issuer_ref=root" }}"#,
            "no parameter",
        ),
        (
            r#"{{ pkiCert "pki/sign/web" (secret "kv/db").Data.name }}"#,
            "made from a secret",
        ),
        (
            r#"{{ $a := "" }}{{ $b := "" }}{{ range 3 }}{{ pkiCert "pki/sign/web" $a }}{{ $a = $b }}{{ $b = secret "kv/db" }}{{ end }}"#,
            "made from a secret",
        ),
        (r#"{{ (secret "kv/db").data }}"#, "a secret has no .data"),
        ("{{ .Data.pw }}", "outside of any secret"),
        (
            "{{ if 1 }}{{ $a := 1 }}{{ end }}{{ $a }}",
            "$a is not declared",
        ),
        (r#"{{ template "other" }}"#, "no template is named"),
        (r#"{{ pod "HOST" }}"#, "only knows NAME"),
        ("{{ break }}", "line 2: "),
        (&deep, "more than 32 levels"),
        (&chained, "over 64 times"),
    ] {
        let mistake = parse(&format!("first line\n{text}")).unwrap_err();
        assert!(
            mistake.starts_with("line 2: ") && mistake.contains(cause),
            "{text}: {mistake}"
        );
    }
    assert!(parse(&"x".repeat(32 * 1024)).is_ok());
    assert!(
        parse(&"x".repeat(32 * 1024 + 1))
            .unwrap_err()
            .contains("32 KiB")
    );
}

#[test]
fn only_the_parts_that_the_syntax_shows_are_needed() {
    for (body, expected) in [
        ("{{ .Data.data.a }}{{ .LeaseID }}", "/Data/data/a /LeaseID"),
        (
            r#"{{ index .Data.data "tls/key" | toJSON }}"#,
            "/Data/data/tls~1key",
        ),
        (
            "{{ $d := .Data }}{{ with $d.data }}{{ .a }}{{ end }}",
            "/Data/ /Data/data/ /Data/data/a",
        ),
        (
            "{{ if .Data.a }}{{ .Data.b }}{{ else }}{{ .Data.c }}{{ end }}",
            "/Data/a/ /Data/b /Data/c",
        ),
        (
            "{{ range .Data.data.list }}{{ .a }}{{ end }}",
            "/Data/data/list",
        ),
        (r#"{{ index .Data.data "list" 0 }}"#, "/Data/data/list"),
        (r#"{{ index .Data.data (env "KEY") }}"#, "/Data/data"),
        (
            "{{ $d := .Data.a }}{{ $d = .Data.b }}{{ $d.c }}",
            "/Data/a/ /Data/a/c /Data/b",
        ),
        ("{{ (or .Data.a .Data.b).c }}", "/Data/a /Data/b"),
        (r#"{{ block "b" .Data.a }}{{ .c }}{{ end }}"#, "/Data/a"),
        (r#"{{ template "head" }}{{ .Data.a }}"#, "/Data/a"),
        ("{{ $unused := .Data.data.a }}", "/Data/data/a/"),
        ("constant", ""),
    ] {
        let template = parse(&format!(
            r#"{{{{ define "head" }}}}{{{{ end }}}}{{{{ with secret "/kv/db" }}}}{body}{{{{ end }}}}"#
        ))
        .unwrap();
        let pointers = &template.needs().reads[&"kv/db".parse().unwrap()];
        assert_eq!(
            Vec::from_iter(pointers.iter().cloned()).join(" "),
            expected,
            "{body}"
        );
    }
}

#[test]
fn the_deepest_templates_fit_a_threads_stack() {
    let nested = "{{ if 0 }}{{ else }}".repeat(97);
    let chained = "{{ else if 0 }}".repeat(64);
    let ends = "{{ end }}".repeat(98);
    let deepest = format!("{nested}{{{{ if 0 }}}}{chained}{{{{ else }}}}last{ends}");
    assert_eq!(render(&deepest).unwrap(), "last");
    for opening in [
        "{{ if 0 }}{{ else }}",
        "{{ range 1 }}",
        r#"{{ block "a" 1 }}"#,
    ] {
        assert!(parse(&opening.repeat(1500)).is_err());
    }
    assert!(parse(&format!("{{{{ {}", "(".repeat(30_000))).is_err());
}

#[test]
fn a_private_key_is_needed_only_where_the_syntax_may_reach_it() {
    for (body, is_needed) in [
        ("{{ .CA }}{{ .Data.issuing_ca | trimSpace }}", false),
        ("{{ with .Data }}{{ .Cert }}{{ end }}", false),
        ("{{ .Key }}", true),
        ("{{ $d := .Data }}{{ $d.private_key }}", true),
        ("{{ if .Data.Key }}{{ end }}", true),
        ("{{ toJSON .Data }}", true),
        (r#"{{ index . "CA" }}"#, true),
    ] {
        let text = format!(r#"{{{{ with pkiCert "pki/issue/web" }}}}{body}{{{{ end }}}}"#);
        let needs = parse(&text).unwrap().needs;
        assert_eq!(!needs.private_keys.is_empty(), is_needed, "{body}");
    }
}

#[test]
fn a_template_that_is_given_nothing_sees_nothing() {
    let define = r#"{{ define "t" }}{{ if . }}given{{ else }}none{{ end }}{{ end }}"#;
    let calls = r#"{{ with 1 }}{{ template "t" }} {{ template "t" . }}{{ end }}"#;
    let template = parse(&format!("{define}{calls}")).unwrap();
    let output = template.render(&Arc::default()).unwrap();
    assert_eq!(output.expose(), b"none given");
}

#[test]
fn a_missing_field_is_an_error_unless_a_condition_asks_for_it() {
    for body in [
        "{{ .gone }}",
        "{{ .null }}",
        r#"{{ index . "gone" }}"#,
        r#"{{ index . "gone" | toJSON }}"#,
        r#"{{ printf "%v" (index . "gone") }}"#,
        "{{ range .gone }}{{ end }}",
        "{{ if .gone.deeper }}{{ end }}",
        "{{ or .gone .null }}",
        "{{ if .pw }}{{ .gone }}{{ end }}",
    ] {
        let error = render(&format!("\n\n{body}")).unwrap_err();
        assert!(
            error.starts_with("line 3: ") && error.contains("missing"),
            "{body}: {error}"
        );
    }
    let asked = r#"{{ if .gone }}a{{ end }}{{ with .gone }}b{{ end }}{{ or .gone "c" }}{{ .gone | sprig_default "d" }}"#;
    assert_eq!(render(asked).unwrap(), "cd");
}

#[test]
fn no_error_quotes_a_value() {
    let mut errors = 0;
    for name in functions::names() {
        for arguments in [
            ".pw",
            ".map",
            ".list .pw",
            ".pw .pw",
            ".map .list",
            ".pw 1 .pw",
            "1 .map",
            ".list 9",
        ] {
            for body in [
                format!("{{{{ {name} {arguments} }}}}"),
                format!("{{{{ range $a, $b := {name} {arguments} }}}}{{{{ .x }}}}{{{{ end }}}}"),
            ] {
                if let Err(error) = render(&body) {
                    assert!(!error.contains(MARKER), "{body}: {error}");
                    errors += 1;
                }
            }
        }
    }
    assert!(errors > 500);
}

#[test]
fn a_runaway_template_ends_at_a_limit() {
    let aliases = (b'a'..b'y').map(|name| {
        format!(
            r"{1}: &{1} [*{0}, *{0}, *{0}]\n",
            name as char,
            (name + 1) as char
        )
    });
    let laughs = format!(
        r#"{{{{ parseYAML "a: &a x\n{}" }}}}"#,
        String::from_iter(aliases)
    );
    for (body, limit) in [
        (
            "{{ range 1000 }}{{ range 1000 }}{{ end }}{{ end }}",
            "100000 iterations",
        ),
        ("{{ range 60000 }}{{ 1 }}{{ 2 }}{{ end }}", "100000 steps"),
        (
            r#"{{ block "a" . }}{{ template "a" . }}{{ end }}"#,
            "too deeply",
        ),
        (
            "{{ range 99999 }}0123456789abcdef{{ end }}",
            "limit of 1 MiB",
        ),
        (
            "{{ $a := .pw }}{{ range 64 }}{{ $a = print $a $a }}{{ end }}",
            "more than a template may hold",
        ),
        (
            r#"{{ $a := printf "%60000s" "" }}{{ range 2000 }}{{ $b := toUpper $a }}{{ end }}"#,
            "64 MiB",
        ),
        (
            r#"{{ $a := printf "%60000s" "" }}{{ replaceAll " " $a $a }}"#,
            "more than a template may hold",
        ),
        (
            "{{ indent 9000000000 .pw }}",
            "more than a template may hold",
        ),
        ("{{ loop 9000000000 }}", "100000 iterations"),
        (&laughs, "more than a template may hold"),
    ] {
        let error = render(body).unwrap_err();
        assert!(error.contains(limit), "{body}: {error}");
    }
}

#[test]
fn our_quoting_keeps_a_value_one_word() {
    let output = render_with(
        json!({ "pw": "a b+'$(x)/@" }),
        "{{ shellQuote .pw }} {{ urlEscape .pw }}",
    )
    .unwrap();
    assert_eq!(output, br"'a b+'\''$(x)/@' a%20b%2B%27%24%28x%29%2F%40");
}

#[test]
fn the_manual_names_every_function() {
    let manual = include_str!("../../../docs/reference/templates.md");
    let missing =
        Vec::from_iter(functions::names().filter(|name| !manual.contains(&format!("`{name}`"))));
    assert_eq!(missing, [""; 0]);
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_bytes_pass_through_unharmed(pieces in prop::collection::vec(prop_oneof![
        any::<Vec<u8>>(),
        "[\u{10ff7f}-\u{10ffff}é]{0,3}".prop_map(String::into_bytes),
    ], 0..4)) {
        let value = pieces.concat();
        prop_assert_eq!(&bytes::from_text(&bytes::to_text(&value)), &value);
        let fields = json!({ "a": data_encoding::BASE64.encode(&value) });
        prop_assert_eq!(render_with(fields, "{{ .a | base64Decode | base64Encode | base64Decode }}").unwrap(), value);
    }

    #[test]
    fn json_and_yaml_give_a_text_back(text in "([-0-9:. #'\"\\\\\n\téyn~_]|.){0,100}") {
        let fields = json!({ "m": { "a": text, "z": 1 } });
        for format in ["JSON", "YAML"] {
            let output = render_with(fields.clone(), &format!("{{{{ (.m | to{format} | parse{format}).a }}}}"));
            prop_assert_eq!(output.unwrap(), text.as_bytes());
        }
    }
}
