//! What the emitters of CUDA C and WGSL share: indentation and control flow.

use std::fmt::{Display, Write};

use super::{Expression, Kind, Operand, Statement};

/// The syntax that differs between CUDA C and WGSL.
pub(super) trait Dialect {
    fn operand(&self, operand: Operand) -> String;
    fn define(&self, register: u32, kind: Kind, expression: Expression) -> String;
    /// Returns the line for a statement that is neither control flow nor a `Let`.
    fn statement(&self, statement: &Statement) -> String;
}

/// Source text, indented by its braces.
#[derive(Default)]
pub(super) struct Text {
    pub(super) text: String,
    depth: usize,
}

impl Text {
    pub(super) fn line(&mut self, line: impl Display) {
        let line = line.to_string();
        self.depth -= usize::from(line.starts_with('}'));
        _ = writeln!(self.text, "{:1$}{line}", "", 2 * self.depth);
        self.depth += usize::from(line.ends_with('{'));
    }

    /// Emits a block of statements, up to its first jump.
    pub(super) fn block(&mut self, block: &[Statement], language: &impl Dialect) {
        for statement in block {
            match *statement {
                Statement::If(condition, ref then, ref otherwise) => {
                    self.line(format_args!("if ({}) {{", language.operand(condition)));
                    self.block(then, language);
                    if !otherwise.is_empty() {
                        self.line("} else {");
                        self.block(otherwise, language);
                    }
                    self.line("}");
                }
                Statement::Loop(ref body) => {
                    self.line("for (;;) {");
                    self.block(body, language);
                    self.line("}");
                }
                Statement::Break => return self.line("break;"),
                Statement::Continue => return self.line("continue;"),
                Statement::Let(register, kind, expression) => {
                    self.line(language.define(register, kind, expression));
                }
                _ => self.line(language.statement(statement)),
            }
        }
    }
}
