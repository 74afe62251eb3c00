//! Replacing a file together with a data file that it names, as a large ONNX model has.
//!
//! Two renames can't be made atomic together. So the new data is first written under an unused
//! name, and the new main file refers to that. Only when nothing refers to the old data does the
//! new data move to the usual name. A kill at any point leaves a main file that refers to its own
//! data.

use std::fs;
use std::io::Read;

use crate::error::in_file;
use crate::staged::StagedFile;
use crate::{Output, Result, Seal};

impl Output {
    /// Writes `data` beside this file, under [`Seal::RAW`], and then `body(name of the data)` to the file.
    ///
    /// The data's name is the file's with `.data` after it. If a file of that name has to stay, the name
    /// ends in `.2.data`, or in the next number that is free.
    pub fn write_with_data(
        &self,
        seal: Seal,
        mut body: impl FnMut(&str) -> Vec<u8>,
        data: impl Read,
    ) -> Result<()> {
        let file_name = self.path().file_name().unwrap_or_default().to_string_lossy();
        let usual_name = format!("{file_name}.data");
        let usual = Self::new(&self.path().with_file_name(&usual_name), self.claim.clone())?;
        let replaces_pair = usual.path().exists()
            && self.is_replaceable(seal)
            && self.mentions(&usual_name)
            && usual.is_replaceable(Seal::RAW);

        let numbered = (2..).map(|number| format!("{file_name}.{number}.data"));
        let names = std::iter::once(usual_name.clone()).chain(numbered);
        let data_path = in_file(usual.path(), || {
            let staged = StagedFile::new(self.path(), Seal::RAW.apply(data))?;
            staged.commit_to_free(names.map(|name| self.path().with_file_name(name)))
        })?;
        let data_name = data_path.file_name().unwrap_or_default().to_string_lossy();
        self.write_sealed(seal, &body(&data_name)[..])
            .inspect_err(|_| _ = fs::remove_file(&data_path))?;

        if replaces_pair {
            let target = usual.target();
            in_file(usual.path(), || StagedFile::copy_of(&data_path, target)?.commit(target))?;
            self.write_sealed(seal, &body(&usual_name)[..])?;
            in_file(&data_path, || fs::remove_file(&data_path))?;
        }
        Ok(())
    }

    /// Whether the existing file contains this text.
    fn mentions(&self, text: &str) -> bool {
        let holds_text =
            |bytes: Vec<u8>| bytes.windows(text.len()).any(|part| part == text.as_bytes());
        fs::read(self.target()).is_ok_and(holds_text)
    }
}
