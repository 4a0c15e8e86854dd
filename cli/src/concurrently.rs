//! Asks a server about many things at once.

use cloudtaser_store::CONCURRENT_READS;
use futures::{StreamExt, TryStreamExt, stream};

/// The results are in the order of the items. The first failure ends the rest.
pub async fn concurrently<T, R, E>(
    items: impl IntoIterator<Item = T>,
    work: impl AsyncFn(T) -> Result<R, E>,
) -> Result<Vec<R>, E> {
    stream::iter(items)
        .map(|item| work(item))
        .buffered(CONCURRENT_READS)
        .try_collect()
        .await
}
