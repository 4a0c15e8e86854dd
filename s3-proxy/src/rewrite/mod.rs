//! `encrypt` and `rekey`: go through a bucket, and write each object anew that needs it.
//!
//! They keep no state. An object that is done says so in its header, so a second run goes on where the first has stopped.

mod conditions;
mod object;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cloudtaser_host::output::counted;
use cloudtaser_host::{note, say};
use cloudtaser_protocol::text::{printable, shell_word};
use futures::{StreamExt, stream};
use hyper::Method;

use self::object::{Outcome, Rewriter};
use crate::backend::BackendRequest;
use crate::eu;
use crate::operations::Proxy;
use crate::operations::uploads::is_truncated;
use crate::s3::query::decode_form;
use crate::s3::request::Target;
use crate::settings::Settings;

const OBJECTS_AT_ONCE: usize = 4;
const REPORT_EVERY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub enum Job {
    Encrypt,
    Rekey,
}

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(value_parser = cloudtaser_protocol::s3::parse_name)]
    bucket: String,
    /// Only the keys that start with this
    #[arg(long, default_value = "")]
    prefix: String,
    /// Only the keys after this one, as a progress line names it
    #[arg(long, value_name = "KEY")]
    start_after: Option<String>,
    /// Only list the objects that would be written
    #[arg(long)]
    dry_run: bool,
    /// Nothing else writes to these keys meanwhile, so the backend need not honour conditions
    #[arg(long)]
    no_other_writers: bool,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Default)]
struct Totals {
    seen: usize,
    written: usize,
    bytes: u64,
    failed: usize,
}

pub async fn run(job: Job, arguments: Arguments) -> Result<()> {
    let proxy = Proxy::start(
        &Arc::new(eu::client(&arguments.settings)),
        &arguments.settings,
    )
    .await?;
    let bucket = Target {
        bucket: arguments.bucket.clone(),
        key: String::new(),
    };
    if !arguments.dry_run && !arguments.no_other_writers {
        conditions::check_are_honoured(&proxy, &bucket).await?;
    }
    let rewriter = Rewriter {
        proxy: &proxy,
        job,
        is_dry_run: arguments.dry_run,
    };
    let mut totals = Totals::default();
    let mut reported_at = Instant::now();
    let mut after = arguments.start_after.clone();
    loop {
        let (keys, has_more) =
            list_page(&proxy, &bucket, &arguments.prefix, after.as_deref()).await?;
        after = keys.last().cloned();
        let rewrite = async |key: String| (rewriter.rewrite(&bucket.with_key(&key)).await, key);
        let mut outcomes = stream::iter(keys.into_iter().filter(|key| !proxy.is_hidden(key)))
            .map(rewrite)
            .buffered(OBJECTS_AT_ONCE);
        while let Some((outcome, key)) = outcomes.next().await {
            totals.add(outcome, &key, arguments.dry_run);
            if reported_at.elapsed() >= REPORT_EVERY {
                reported_at = Instant::now();
                note!(
                    "{} so far, up to {}",
                    totals.describe(arguments.dry_run),
                    shell_word(&key)
                );
            }
        }
        if !has_more || after.is_none() {
            break;
        }
    }
    say!("{}.", totals.describe(arguments.dry_run));
    note_what_is_left(&proxy, &bucket, &arguments.prefix).await;
    ensure!(
        totals.failed == 0,
        "{} stayed as they were. Mend the cause, and run this again",
        counted(totals.failed, "object")
    );
    Ok(())
}

/// Also returns whether more keys follow.
async fn list_page(
    proxy: &Proxy,
    bucket: &Target,
    prefix: &str,
    after: Option<&str>,
) -> Result<(Vec<String>, bool)> {
    let mut request = BackendRequest::new(Method::GET, bucket)
        .parameter("list-type", 2)
        .parameter("encoding-type", "url")
        .parameter("prefix", prefix);
    if let Some(after) = after {
        request = request.parameter("start-after", after);
    }
    let (_, page) = proxy
        .backend
        .ask(request)
        .await
        .with_context(|| format!("cannot list {}", bucket.bucket))?;
    let mut keys = Vec::from_iter(page.all("Contents").filter_map(|entry| entry.get("Key")));
    if page.get("EncodingType").is_some() {
        keys = keys
            .iter()
            .map(|key| decode_form(key))
            .collect::<Result<_, _>>()?;
    }
    ensure!(
        !keys.is_empty() || !is_truncated(&page),
        "the backend's listing has stopped early. Run this again"
    );
    Ok((keys, is_truncated(&page)))
}

async fn note_what_is_left(proxy: &Proxy, bucket: &Target, prefix: &str) {
    let ask = async |name| {
        proxy
            .backend
            .ask(BackendRequest::new(Method::GET, bucket).parameter(name, ""))
            .await
            .map(|(_, document)| document)
    };
    match ask("versioning").await {
        Ok(versioning) if versioning.get("Status").is_some() => note!(
            "The bucket keeps versions. Each earlier version stays as it was, until you or a lifecycle rule deletes it."
        ),
        Ok(_) => {}
        Err(error) => note!(
            "Cannot tell whether the bucket keeps versions ({:?}). Check that yourself: each earlier version stays as it was.",
            error.code
        ),
    }
    match ask("uploads").await {
        Ok(uploads) => {
            let count = uploads
                .all("Upload")
                .filter(|upload| upload.get("Key").is_some_and(|key| key.starts_with(prefix)))
                .count();
            if count > 0 {
                note!(
                    "The bucket has {}. Each ends as it began, so run this again after any that a client completes. Abort those of a stopped run.",
                    counted(count, "unfinished upload")
                );
            }
        }
        Err(error) => note!(
            "Cannot list the bucket's unfinished uploads ({:?}). Check that yourself: each ends as it began.",
            error.code
        ),
    }
}

impl Totals {
    fn add(&mut self, outcome: crate::s3::error::Result<Outcome>, key: &str, is_dry_run: bool) {
        self.seen += 1;
        match outcome {
            Ok(Outcome::NotNeeded) => {}
            Ok(Outcome::Written { bytes }) => {
                self.written += 1;
                self.bytes += bytes;
                if is_dry_run {
                    say!("{}", printable(key));
                }
            }
            Err(error) => {
                self.failed += 1;
                note!("{}: {error}", printable(key));
            }
        }
    }

    fn describe(&self, is_dry_run: bool) -> String {
        let verb = if is_dry_run { "Would write" } else { "Wrote" };
        format!(
            "{verb} {} of {} ({} MiB)",
            self.written,
            counted(self.seen, "object"),
            self.bytes >> 20
        )
    }
}
