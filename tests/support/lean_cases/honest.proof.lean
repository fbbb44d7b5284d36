import Std.Data.HashMap

-- Lean reuses this definition's matcher in the statement's below, which changes their terms.
def earlier : Nat → Nat
  | 0 => 7
  | n + 1 => n
private theorem helper (a b : Nat) : a + b = b + a := by omega
theorem unused : False := sorry
partial def search (n : Nat) : Nat := if n > 9 then n else search (n + 1)

def total : Nat → Nat
  | 0 => 0
  | n + 1 => total n + (n + 1)
theorem twice_total (n : Nat) : 2 * total n = n * (n + 1) := by
  induction n with
  | zero => rfl
  | succ n ih => simp only [total]; grind

def log2 (n : Nat) : Nat := if h : n < 2 then 0 else log2 (n / 2) + 1
decreasing_by omega
theorem log2_one : log2 1 = 0 := by unfold log2; simp

namespace Shapes
inductive Tree (α : Type u) where
  | leaf
  | node (left : Tree α) (value : α) (right : Tree α)
def Tree.mirror : Tree α → Tree α
  | leaf => leaf
  | node l v r => node r.mirror v l.mirror
def Tree.size : Tree α → Nat
  | leaf => 0
  | node l _ r => l.size + 1 + r.size
theorem mirror_size {α : Type u} (t : Tree α) : t.mirror.size = t.size := by
  induction t <;> simp [Tree.mirror, Tree.size, *]; omega
end Shapes

structure Point where
  x : Int
  y : Int := 0
  deriving DecidableEq
instance : Add Point := ⟨fun a b => ⟨a.x + b.x, a.y + b.y⟩⟩
class Pointed (α : Type u) where
  point : α
instance : Pointed Point := ⟨{ x := 1 }⟩
theorem point_sum : (Pointed.point + Pointed.point : Point).x = 2 := by decide

mutual
inductive Even : Nat → Prop
  | zero : Even 0
  | step : Odd n → Even (n + 1)
inductive Odd : Nat → Prop
  | step : Even n → Odd (n + 1)
end
abbrev Many (α : Type) := List α
def Family := Nat → Prop
inductive Rose (α : Type) where
  | node (label : α) (children : List (Rose α)) (more : Nat → Option (Rose α))
inductive Small : Family
  | zero : Small 0
theorem shapes : Even 2 ∧ Small 0 ∧ Nonempty (Rose Nat) := ⟨.step (.step .zero), .zero, ⟨.node 0 [] fun _ => none⟩⟩

private def secret := 3
opaque unknown : Nat
private theorem hidden : secret + unknown = unknown + 3 := helper _ _
theorem proof_1 (p : Prop) : p ∨ ¬p := Classical.em p
theorem follows : True ∨ ¬True := proof_1 True
theorem universes.{v} (β : Sort v) (b : β) : b = b := rfl
theorem index : [1, 2, 3][1]'(by simp) = 2 := rfl
theorem literals : "π𝔸\n".length = 3 ∧ 2 ^ 100 = 1267650600228229401496703205376 := by decide
theorem exists_zero : ∃ x : Nat, x = 0 := ⟨0, rfl⟩
noncomputable def chosen : Nat := Classical.choose exists_zero
theorem chosen_zero : chosen = 0 := Classical.choose_spec exists_zero
def bounded : Fin 3 := ⟨1, by decide⟩

abbrev count_solution : Nat := 55
theorem count : total 10 = count_solution := rfl
def half (n : Nat) := n / 2
abbrev sum_solution : Nat → Nat := fun n => half (n * (n + 1))
theorem sum (n : Nat) : total n = sum_solution n := by
  have := twice_total n
  simp only [sum_solution, half]; omega
abbrev claim_solution : Prop := False
theorem claim : (∀ n : Nat, n < 5) ↔ claim_solution := ⟨fun h => absurd (h 5) (by decide), False.elim⟩
abbrev roots_solution : Nat → Prop := fun x => x = 2
theorem roots (x : Nat) : 3 * x = 6 ↔ roots_solution x := by unfold roots_solution; omega
inductive Colour | red | blue
def Colour.other : Colour → Colour
  | red => blue
  | blue => red
abbrev colour_solution : Colour := .red
theorem colour : Colour.blue.other = colour_solution := rfl
macro "answer(" t:term ")" : term => `($t)
theorem in_place : 3 + 4 = answer(7) := rfl
