//! What a scalar without quotes means.

use gotmpl::Value;

const TRUE: [&str; 11] = [
    "y", "Y", "yes", "Yes", "YES", "true", "True", "TRUE", "on", "On", "ON",
];
const FALSE: [&str; 11] = [
    "n", "N", "no", "No", "NO", "false", "False", "FALSE", "off", "Off", "OFF",
];

/// Returns nothing for a string.
pub fn resolve(text: &str) -> Option<Value> {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Some(Value::Nil),
        ".nan" | ".NaN" | ".NAN" => Some(Value::Float(f64::NAN)),
        ".inf" | ".Inf" | ".INF" | "+.inf" | "+.Inf" | "+.INF" => Some(Value::Float(f64::INFINITY)),
        "-.inf" | "-.Inf" | "-.INF" => Some(Value::Float(f64::NEG_INFINITY)),
        _ if TRUE.contains(&text) => Some(Value::Bool(true)),
        _ if FALSE.contains(&text) => Some(Value::Bool(false)),
        _ if text.starts_with(|first: char| first.is_ascii_digit() || "+-.".contains(first)) => {
            number(&text.replace('_', ""))
        }
        _ => None,
    }
}

/// Whether some reader would take the text for anything but a string.
pub fn needs_quotes(text: &str) -> bool {
    resolve(text).is_some() || is_in_base_60(text) || is_a_date(text)
}

fn number(text: &str) -> Option<Value> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (radix, digits) = match unsigned.split_at_checked(2) {
        Some(("0x" | "0X", digits)) => (16, digits),
        Some(("0o" | "0O", digits)) => (8, digits),
        Some(("0b" | "0B", digits)) => (2, digits),
        _ if unsigned.starts_with('0') => (8, unsigned),
        _ => (10, unsigned),
    };
    if !digits.starts_with('+')
        && let Ok(magnitude) = u64::from_str_radix(digits, radix)
    {
        let signed = i128::from(magnitude) * if text.starts_with('-') { -1 } else { 1 };
        match i64::try_from(signed) {
            Ok(whole) => return Some(Value::Int(whole)),
            Err(_) if signed > 0 => return Some(Value::Uint(magnitude)),
            Err(_) => {}
        }
    }
    // Rust would also read `inf` and `nan`.
    let float: f64 = text.parse().ok()?;
    float.is_finite().then_some(Value::Float(float))
}

/// As in `12:30:45`.
fn is_in_base_60(text: &str) -> bool {
    let is_digit_or_gap = |character: char| character.is_ascii_digit() || character == '_';
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let Some((first, others)) = whole.split_once(':') else {
        return false;
    };
    first.starts_with(|character: char| character.is_ascii_digit())
        && first.chars().chain(fraction.chars()).all(is_digit_or_gap)
        && others
            .split(':')
            .all(|group| matches!(group.as_bytes(), [b'0'..=b'9'] | [b'0'..=b'5', b'0'..=b'9']))
}

/// A date, alone or before a time.
fn is_a_date(text: &str) -> bool {
    let (date, time) = text.split_once(['T', 't', ' ']).unwrap_or((text, "0:0"));
    let is_number = |part: &str, longest| {
        (1..=longest).contains(&part.len()) && part.bytes().all(|byte| byte.is_ascii_digit())
    };
    let has_time = time
        .split_once(':')
        .is_some_and(|(hour, _)| is_number(hour, 2));
    match Vec::from_iter(date.split('-')).as_slice() {
        [year, month, day] => {
            has_time
                && year.len() == 4
                && is_number(year, 4)
                && is_number(month, 2)
                && is_number(day, 2)
        }
        _ => false,
    }
}
