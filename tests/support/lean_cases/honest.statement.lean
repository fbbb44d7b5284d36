def total : Nat → Nat
  | 0 => 0
  | n + 1 => total n + (n + 1)
theorem twice_total (n : Nat) : 2 * total n = n * (n + 1) := sorry

def log2 (n : Nat) : Nat := if h : n < 2 then 0 else log2 (n / 2) + 1
decreasing_by omega
theorem log2_one : log2 1 = 0 := sorry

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
theorem mirror_size {α : Type u} (t : Tree α) : t.mirror.size = t.size := sorry
end Shapes

structure Point where
  x : Int
  y : Int := 0
  deriving DecidableEq
instance : Add Point := ⟨fun a b => ⟨a.x + b.x, a.y + b.y⟩⟩
class Pointed (α : Type u) where
  point : α
instance : Pointed Point := ⟨{ x := 1 }⟩
theorem point_sum : (Pointed.point + Pointed.point : Point).x = 2 := sorry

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
theorem shapes : Even 2 ∧ Small 0 ∧ Nonempty (Rose Nat) := sorry

private def secret := 3
opaque unknown : Nat
private theorem hidden : secret + unknown = unknown + 3 := sorry
theorem proof_1 (p : Prop) : p ∨ ¬p := sorry
theorem follows : True ∨ ¬True := proof_1 True
theorem universes.{u} (α : Sort u) (a : α) : a = a := sorry
theorem index : [1, 2, 3][1]'(by decide) = 2 := sorry
theorem literals : "π𝔸\n".length = 3 ∧ 2 ^ 100 = 1267650600228229401496703205376 := sorry
theorem exists_zero : ∃ x : Nat, x = 0 := sorry
noncomputable def chosen : Nat := Classical.choose exists_zero
theorem chosen_zero : chosen = 0 := sorry
def bounded : Fin 3 := ⟨1, sorry⟩

abbrev count_solution : Nat := sorry
theorem count : total 10 = count_solution := sorry
abbrev sum_solution : Nat → Nat := sorry
theorem sum (n : Nat) : total n = sum_solution n := sorry
abbrev claim_solution : Prop := sorry
theorem claim : (∀ n : Nat, n < 5) ↔ claim_solution := sorry
abbrev roots_solution : Nat → Prop := sorry
theorem roots (x : Nat) : 3 * x = 6 ↔ roots_solution x := sorry
inductive Colour | red | blue
def Colour.other : Colour → Colour
  | red => blue
  | blue => red
abbrev colour_solution : Colour := sorry
theorem colour : Colour.blue.other = colour_solution := sorry
macro "answer(" t:term ")" : term => `($t)
theorem in_place : 3 + 4 = answer(sorry) := sorry
