//! Chooses how long a pull waits for the EU side.
//!
//! Only its registry knows whether an image is public, and no failure of ours may hold up one that is. So the first wait
//! is short, and the kubelet then tries without our credentials. If it asks again and has made no container of the image
//! in between, the wait is long. If that brings the credentials, the EU side is merely slow, and the image's later pulls on
//! this node get the long wait at once.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use cloudtaser_cri::Runtime;
use cloudtaser_docker_config::ImageName;
use parking_lot::Mutex;
use tokio::time::timeout;

const RUNTIME_TIMEOUT: Duration = Duration::from_secs(1);
/// Of each list. What is forgotten costs one more short wait.
const MAX_REMEMBERED: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wait {
    Short,
    Long,
}

#[derive(Default)]
pub struct Patience {
    misses: Mutex<VecDeque<Miss>>,
    private_images: Mutex<VecDeque<String>>,
}

/// A wait ran out, and the kubelet went on without a stand-in's credentials.
struct Miss {
    pod_uid: String,
    image: String,
    at: SystemTime,
}

impl Wait {
    pub fn duration(self) -> Duration {
        match self {
            Self::Short => Duration::from_secs(2),
            // It leaves time for the report before the provider gives up.
            Self::Long => Duration::from_secs(24),
        }
    }
}

impl Patience {
    pub async fn choose(&self, runtime: &Runtime, pod_uid: &str, image: &str) -> Wait {
        let Some(miss) = self.take_miss(pod_uid, image) else {
            return self.for_a_first_try(image);
        };
        match timeout(RUNTIME_TIMEOUT, has_made_a_container_since(runtime, &miss)).await {
            Ok(Ok(true)) => {
                tracing::debug!(image, "the image was pulled without a stand-in");
                self.private_images.lock().retain(|known| known != image);
                Wait::Short
            }
            Ok(Ok(false)) => Wait::Long,
            unknown => {
                tracing::debug!(image, ?unknown, "cannot tell whether the image was pulled");
                Wait::Long
            }
        }
    }

    pub fn note_miss(&self, pod_uid: &str, image: &str) {
        let miss = Miss {
            pod_uid: pod_uid.into(),
            image: image.into(),
            at: SystemTime::now(),
        };
        remember(&mut self.misses.lock(), miss);
    }

    pub fn note_credentials(&self, image: &str, wait: Wait) {
        if wait == Wait::Long && self.for_a_first_try(image) == Wait::Short {
            remember(&mut self.private_images.lock(), image.into());
        }
    }

    fn for_a_first_try(&self, image: &str) -> Wait {
        if self
            .private_images
            .lock()
            .iter()
            .any(|known| known == image)
        {
            Wait::Long
        } else {
            Wait::Short
        }
    }

    fn take_miss(&self, pod_uid: &str, image: &str) -> Option<Miss> {
        let mut misses = self.misses.lock();
        let index = misses
            .iter()
            .position(|miss| miss.pod_uid == pod_uid && miss.image == image)?;
        misses.remove(index)
    }
}

fn remember<T>(list: &mut VecDeque<T>, item: T) {
    list.push_front(item);
    list.truncate(MAX_REMEMBERED);
}

async fn has_made_a_container_since(runtime: &Runtime, miss: &Miss) -> Result<bool> {
    let wanted = ImageName::parse(&miss.image)?;
    for container in runtime.containers_of(&miss.pod_uid).await? {
        let created = UNIX_EPOCH + Duration::from_nanos(container.created_at.unsigned_abs());
        if created < miss.at {
            continue;
        }
        let digests = runtime.image_of(&container).await?.digests;
        let mut names = digests.iter().flat_map(|digest| ImageName::parse(digest));
        if names.any(|name| name.has_repository_of(&wanted)) {
            return Ok(true);
        }
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_credentials_after_a_long_wait_make_other_pods_wait_long() {
        let patience = Patience::default();
        let runtime = Runtime::new("/no/runtime".into());
        let choose = |pod, image| patience.choose(&runtime, pod, image);
        patience.note_credentials("r.example/app", Wait::Short);
        patience.note_miss("first", "r.example/app");
        assert_eq!(choose("first", "r.example/other").await, Wait::Short);
        assert_eq!(choose("first", "r.example/app").await, Wait::Long);
        assert_eq!(choose("second", "r.example/app").await, Wait::Short);
        patience.note_credentials("r.example/app", Wait::Long);
        assert_eq!(choose("second", "r.example/app").await, Wait::Long);
    }
}
