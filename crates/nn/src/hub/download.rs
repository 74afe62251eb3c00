//! Bringing one file's bytes into the cache: resuming after a break, and refusing what is wrong.

use std::io::{Read, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ureq::http::StatusCode;

use super::cache::Cache;
use super::client::{Client, RemoteFile, Response, header};
use super::contents::{self, Checksum, Metadata};
use super::failure::{Backoff, Failure, Outcome};
use super::settings;
use super::store::{self, Partial};

/// Downloads `file` into the cache. Its revision must be the commit in `metadata`.
pub(super) fn download(
    client: &Client,
    cache: &Cache,
    file: RemoteFile<'_>,
    metadata: &Metadata,
) -> Outcome<()> {
    let RemoteFile { revision: commit, name, .. } = file;
    let progress = progress_bar(name, metadata.size);
    // Without a checksum, a commit and a name still tell which bytes an unfinished download holds.
    let stand_in = Checksum::of_text(&format!("{commit}/{name}"));
    let key = metadata.checksum.as_ref().unwrap_or(&stand_in);
    let patience = client.download_timeout * (Backoff::MAX_RETRIES + 1);
    let partial = Partial::open(cache, key, patience)?;

    // Another commit may have the same file, or another process may have just fetched it.
    if let Some(checksum) = &metadata.checksum
        && checksum.matches(&cache.blob(checksum)).unwrap_or(false)
        && store::link(cache, commit, name, checksum).is_ok()
    {
        return Ok(partial.clear()?);
    }

    Download { client, file, metadata, partial: &partial, progress, size: metadata.size }.run()?;
    let checksum = match &metadata.checksum {
        Some(declared) => declared,
        None => &Checksum::of_file(&partial.path)?,
    };
    Ok(partial.finish(cache, commit, name, checksum)?)
}

struct Download<'a> {
    client: &'a Client,
    file: RemoteFile<'a>,
    metadata: &'a Metadata,
    partial: &'a Partial,
    progress: ProgressBar,
    /// The file's size, from the metadata or else from the first answer that gives it.
    size: Option<u64>,
}

impl Download<'_> {
    /// Downloads the whole file into `partial`, and verifies it.
    fn run(mut self) -> Outcome<()> {
        let inherited = self.partial.len()?;
        let mut mismatch = self.complete()?;
        if mismatch.is_some() && inherited > 0 {
            // The fault may be in the bytes that an earlier run left.
            mismatch = self.complete()?;
        }
        mismatch.map_or(Ok(()), |cause| Err(self.refusal(&cause)))
    }

    /// Fetches the bytes that `partial` lacks. If the finished file fails verification, this clears
    /// it and returns the cause.
    fn complete(&mut self) -> Outcome<Option<String>> {
        let (mut backoff, mut furthest) = (Backoff::default(), self.partial.len()?);
        while let Err(failure) = self.fetch_rest() {
            // Only getting further than before counts as progress. Otherwise a server that ignores
            // ranges and always breaks off would be retried for ever.
            if self.partial.len()? > furthest && matches!(failure, Failure::Connection(_)) {
                (backoff, furthest) = (Backoff::default(), self.partial.len()?);
            } else {
                backoff.wait(failure)?;
            }
        }
        let mismatch = self.metadata.mismatch(&self.partial.path, self.file.name)?;
        if mismatch.is_some() {
            self.partial.clear()?;
        }
        Ok(mismatch)
    }

    /// Makes one request for the bytes that `partial` lacks, and appends them.
    fn fetch_rest(&mut self) -> Outcome<()> {
        let mut held = self.partial.len()?;
        if self.size.is_some_and(|size| held >= size) {
            return Ok(());
        }
        let mut response = self.client.contents(self.file, held)?;
        if response.status() == StatusCode::RANGE_NOT_SATISFIABLE {
            response = self.client.contents(self.file, 0)?;
        }
        let (start, total) = self.extent(&response, held)?;
        if start < held {
            self.partial.clear()?;
            held = 0;
        }
        self.size = self.size.or(total);
        if let Some(size) = self.size {
            self.progress.set_length(size);
        }
        self.progress.set_position(held);
        self.progress.reset_eta();
        self.append(response, held)
    }

    /// Returns the offset in the file at which a response starts, and the file's size if it is
    /// given.
    ///
    /// A response that can't be the file is rejected here, before the `held` bytes are discarded.
    fn extent(&self, response: &Response, held: u64) -> Outcome<(u64, Option<u64>)> {
        let (start, total) = if response.status() == StatusCode::PARTIAL_CONTENT {
            let range = header(response, "content-range").and_then(parse_content_range);
            let range = range.filter(|(start, _)| [0, held].contains(start));
            range.ok_or_else(|| self.refusal("it isn't the part that was asked for"))?
        } else {
            (0, response.body().content_length())
        };
        // Only a chunked body marks its own end. Any other that is cut short looks whole.
        let is_chunked = header(response, "transfer-encoding").is_some();
        let is_html = response.body().mime_type() == Some("text/html");
        match (total, self.size) {
            (Some(total), Some(size)) if total != size => Err(match is_html {
                true => self.refusal(contents::WEB_PAGE),
                false => self.refusal(&contents::wrong_size(total, size)),
            }),
            (None, None) if self.metadata.checksum.is_none() && !is_chunked => {
                Err(self.refusal("it comes with neither a checksum nor a size"))
            }
            _ => Ok((start, total)),
        }
    }

    /// Appends an answer's body to the bytes that are `held`.
    fn append(&self, response: Response, mut held: u64) -> Outcome<()> {
        // One byte more than is due shows that a body is too long, without filling the disk.
        let limit = self.size.map_or(u64::MAX, |size| size.saturating_sub(held).saturating_add(1));
        let mut body = response.into_body().into_reader().take(limit);
        let mut buffer = vec![0; 128 << 10];
        let cause = loop {
            match body.read(&mut buffer) {
                Ok(0) if self.size.is_none_or(|size| held >= size) => return Ok(()),
                Ok(0) => break "it was cut short".to_owned(),
                Ok(count) => {
                    (&self.partial.file).write_all(&buffer[..count])?;
                    held += count as u64;
                    self.progress.set_position(held);
                }
                Err(error) => break error.to_string(),
            }
        };
        let name = self.file.name;
        if contents::is_stray_web_page(&self.partial.path, name)? {
            self.partial.clear()?;
            return Err(self.refusal(contents::WEB_PAGE));
        }
        Err(Failure::Connection(format!(
            "the download of `{name}` broke off after {held} bytes ({cause})"
        )))
    }

    fn refusal(&self, cause: &str) -> Failure {
        let (origin, name) = (self.client.origin(), self.file.name);
        Failure::fatal(format!("what {origin} sent for `{name}` was refused, because {cause}"))
    }
}

/// Parses a header like `bytes 10-19/755` into the first byte's offset and the file's size. The
/// size may be given as `*`.
fn parse_content_range(text: &str) -> Option<(u64, Option<u64>)> {
    let (range, total) = text.strip_prefix("bytes ")?.split_once('/')?;
    Some((range.split_once('-')?.0.parse().ok()?, total.parse().ok()))
}

fn progress_bar(name: &str, size: Option<u64>) -> ProgressBar {
    if settings::is_on("HF_HUB_DISABLE_PROGRESS_BARS") {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}  {eta} left");
    let bar = size
        .map_or_else(ProgressBar::no_length, ProgressBar::new)
        .with_style(style.expect("the template is valid"))
        .with_message(name.to_owned())
        .with_finish(ProgressFinish::AndClear);
    // Draw the bar at once, so that the user sees any wait for the server or for another process.
    bar.tick();
    bar
}
