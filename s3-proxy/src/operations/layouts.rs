//! The layouts of objects in parts that were read lately. With one, a range takes a single request.

use std::collections::HashMap;
use std::sync::Arc;

use cloudtaser_object_format::Layout;
use parking_lot::Mutex;

use crate::s3::request::Target;

const MAX_OBJECTS: usize = 512;
/// Each takes 32 bytes.
const MAX_PARTS: usize = 60_000;

/// A name may have another object by now, so each layout is kept with its object's id.
#[derive(Default)]
pub struct Layouts(Mutex<HashMap<Target, Known>>);

pub type Known = ([u8; 16], Arc<Layout>);

impl Layouts {
    pub fn last_of(&self, target: &Target) -> Option<Known> {
        self.0.lock().get(target).cloned()
    }

    pub fn note(&self, target: &Target, known: Known) {
        let mut all = self.0.lock();
        while all.len() >= MAX_OBJECTS
            || all
                .values()
                .map(|(_, layout)| layout.parts().len())
                .sum::<usize>()
                > MAX_PARTS
        {
            all.retain(|_, _| fastrand::bool());
        }
        all.insert(target.clone(), known);
    }

    pub fn forget(&self, target: &Target) {
        self.0.lock().remove(target);
    }
}
