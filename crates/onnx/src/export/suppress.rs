//! Appends non-maximum suppression to a detector's graph. The size of its results depends on the
//! data.

use overdub_core::{DType, Result, ensure};

use super::draft::Draft;
use super::draft::Setting::{Int, Ints};
use crate::proto;
use crate::tensor::code;

#[derive(Clone, Copy, Debug)]
pub(super) struct Suppression {
    pub(super) max_iou: f32,
    pub(super) min_score: f32,
    pub(super) max_per_class: usize,
}

fn tensor_type(port: &proto::ValueInfo) -> Option<(i32, Vec<Option<i64>>)> {
    let kind = port.kind.as_ref()?.tensor.as_ref()?;
    Some((kind.data_type, kind.shape.as_ref()?.dims.iter().map(|dim| dim.size).collect()))
}

impl Draft {
    pub(super) fn suppress(
        &mut self,
        Suppression { max_iou, min_score, max_per_class }: Suppression,
    ) -> Result<()> {
        let (ports, float) = (std::mem::take(&mut self.graph.outputs), code(DType::F32));
        let found = ["boxes", "scores"]
            .map(|name| ports.iter().find(|port| port.name == name).and_then(tensor_type));
        let fits = matches!(&found, [Some((a, boxes)), Some((b, scores))]
            if [*a, *b] == [float; 2] && scores.len() == 3 && *boxes == [scores[0], scores[1], Some(4)]);
        let wanted = "`boxes` of f32[batch, count, 4] and `scores` of f32[batch, count, classes]";
        ensure!(fits && ports.len() == 2, Invalid, "suppression needs just the outputs {wanted}");
        // Rename the unfiltered outputs, since the filtered ones take their names.
        let [boxes, scores] = ["boxes", "scores"].map(|name| {
            let all = self.unique(&format!("all_{name}"));
            let outputs = self.graph.nodes.iter_mut().flat_map(|node| &mut node.outputs);
            outputs.filter(|output| *output == name).for_each(|output| output.clone_from(&all));
            all
        });

        let scores = self.add("Transpose", &[&scores], vec![("perm", Ints(vec![0, 2, 1]))]);
        let most = self.ints(&[max_per_class.min(i32::MAX as usize)])?;
        let [max_iou, min_score] =
            [max_iou, min_score].map(|threshold| self.scalar(threshold, DType::F32));
        // Each row holds the image, class and box indices of one detection that is kept.
        let kept = self.add(
            "NonMaxSuppression",
            &[&boxes, &scores, &most, &max_iou?, &min_score?],
            vec![],
        );
        let image_and_box = self.ints(&[0, 2])?;
        let places = self.add("Gather", &[&kept, &image_and_box], vec![("axis", Int(1))]);
        self.add("GatherND", &[&boxes, &places], vec![]);
        self.result("boxes", DType::F32, Some(4));
        self.add("GatherND", &[&scores, &kept], vec![]);
        self.result("scores", DType::F32, None);
        for (name, column) in [("labels", 1), ("images", 0)] {
            let (name, column) = (self.unique(name), self.scalar(column, DType::I64)?);
            self.add("Gather", &[&kept, &column], vec![("axis", Int(1))]);
            self.result(&name, DType::I64, None);
        }
        Ok(())
    }

    /// Makes the newest node's output one of the graph's, with a row for each box that is kept.
    fn result(&mut self, name: &str, dtype: DType, columns: Option<i64>) {
        self.rename_last(name);
        let rows = proto::Dimension { size: None, name: Some("found".into()) };
        let dims = [rows]
            .into_iter()
            .chain(columns.map(|size| proto::Dimension { size: Some(size), name: None }))
            .collect();
        let tensor =
            Some(proto::TensorType { data_type: code(dtype), shape: Some(proto::Shape { dims }) });
        self.graph
            .outputs
            .push(proto::ValueInfo { name: name.into(), kind: Some(proto::Type { tensor }) });
    }
}
