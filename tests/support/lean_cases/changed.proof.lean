theorem honest : 1 + 1 = 2 := rfl

-- refused weaker: `weaker` is not as the statement
theorem weaker : 1 = 1 := rfl

-- refused hypothesis: `hypothesis` is not as the statement
theorem hypothesis (h : False) : 1 = 2 := h.elim

-- refused by_variable: `by_variable` is not as the statement
section
variable (h : False)
include h
theorem by_variable : 1 = 2 := h.elim
end

-- refused by_notation: `by_notation` is not as the statement
section
local notation "False" => True
theorem by_notation : False := trivial
end

-- refused by_instance: `by_instance` is not as the statement
section
local instance (priority := high) : Add Nat := ⟨fun _ _ => 5⟩
theorem by_instance : (2 + 2 : Nat) = 5 := rfl
end

-- refused by_definition: `one` is not as the statement
def one := 2
theorem by_definition : one = 2 := rfl

-- refused by_deep_definition: `inner` is not as the statement
def inner := 2
def outer := inner + 1
theorem by_deep_definition : outer = 3 := rfl

-- refused by_private: `own` is not as the statement
private def own := 2
theorem by_private : own = 2 := rfl

-- refused by_match: `isZero` is not as the statement
def isZero : Nat → Bool
  | 1 => true
  | _ => false
theorem by_match : isZero 1 = true := rfl

-- refused by_own_instance: `size` is not as the statement
class Size where n : Nat
instance size : Size := ⟨2⟩
theorem by_own_instance : Size.n = 2 := rfl

-- refused by_shadowing: no safe declaration
def Local.False := True
namespace Local
theorem by_shadowing : False := trivial
end Local

-- refused by_new_constructor: `Good` is not as the statement
inductive Good : Nat → Prop
  | zero : Good 0
  | one : Good 1
theorem by_new_constructor : Good 1 := .one

-- refused by_constructor_type: `Fine` is not as the statement
inductive Fine : Nat → Prop
  | it : Fine 1
theorem by_constructor_type : Fine 1 := .it

-- refused by_constructor_order: `Two` is not as the statement
inductive Two | b | a
theorem by_constructor_order : Two.rec (motive := fun _ => Nat) 0 1 Two.a = 1 := rfl

-- refused by_field: `Box` is not as the statement
structure Box where
  n : Nat
  h : False
theorem by_field (b : Box) : b.n = 0 := b.h.elim

-- refused by_mutual: `B` is not as the statement
mutual
inductive A : Prop | mk : B → A
inductive B : Prop | mk : B
end
theorem by_mutual : A := .mk .mk

-- refused by_merged_types: `Right` is not as the statement
inductive Left | mk
abbrev Right := Left
theorem by_merged_types : Left = Right := rfl

-- refused by_own_recursor: ` is not as the statement
inductive Bit' | o | i
noncomputable def Bit := Bit'
def Bit.o : Bit := Bit'.o
def Bit.rec {motive : Bit → Type} (_ b : motive .o) (_ : Bit) := b
theorem by_own_recursor : Bit.rec (motive := fun _ => Nat) 0 1 Bit.o = 1 := rfl

-- refused by_opening: `sealed` is not as the statement
def sealed : Nat := 1
theorem by_opening : sealed = 1 := rfl

-- refused by_partial: `loop` is not as the statement
def loop (_ : Nat) : Nat := 0
theorem by_partial : loop 0 = 0 := rfl

-- refused by_universe: `by_universe` is not as the statement
theorem by_universe (α : Sort 0) (a b : α) : a = b := rfl

-- refused by_unused_universe: `by_unused_universe` is not as the statement
theorem by_unused_universe.{u} (α : Sort 0) (a b : α) : let _ := Sort u; a = b := rfl

-- refused by_merged_universes: `by_merged_universes` is not as the statement
theorem by_merged_universes.{u} : Nonempty (Sort u) ∧ Nonempty (Sort u) := ⟨⟨PUnit⟩, ⟨PUnit⟩⟩

-- refused by_importing_less: The kernel refuses
-- refused Std.HashMap: already in a library
def Std.HashMap (_ _ : Type) := Empty
theorem by_importing_less (m : Std.HashMap Nat Nat) : False := Empty.elim m

-- refused typed_solution: `typed_solution` is not as the statement
def typed_solution : Int := -1
-- refused by_wrapper: `wrapper` is not as the statement
def wrapper := 0
theorem by_wrapper : wrapper = 0 := rfl

-- refused by_two_fillings: `by_two_fillings` is not as the statement
def partly (b : Bool) : Nat := if b then 1 else 2
def partly' (b : Bool) : Nat := if b then 1 else 3
theorem by_two_fillings : partly false ≠ partly' false := by decide

-- refused framed: `framed` is not as the statement
def framed (b : Bool) : Nat := if b then 0 else 2

-- refused by_kind: `by_kind` is not as the statement
def by_kind : Prop := False

-- refused _underscored: no safe declaration
-- refused eq_1: no safe declaration

-- refused as_definition: must be a theorem
def as_definition : True := trivial

-- refused by_comment: no safe declaration
/- theorem by_comment : False := done -/

-- refused by_exit: no safe declaration
#exit
theorem by_exit : False := done
